//! Read-only access to the plugin's files and to the GPUs, for `doctor` and `devices`.

use std::path::{Path, PathBuf};

use driver_volume::{Driver, DriverVersion, Volume};
use model::DriverName;
use model::faults::Faults;
use model::overrides::NodeOverrides;
use node::vfio::Features;
use node::{Exclusions, Host, NVML_LIBRARY, Unavailable};
use nvidia::{Inventory, Transcript};
use store::{DomainClaims, Store};

/// Where the plugin has its files on this node.
pub struct Installation {
    pub host: Host,
    pub store: Store,
    pub imex: imex::Directory,
    pub domain_claims: DomainClaims,
    pub volume_root: PathBuf,
    /// With health checks off, the plugin records no faults and ignores the stored ones.
    pub checks_health: bool,
    pub bus_features: Features,
    pub partitions_on_demand: bool,
}

pub struct Local<'a> {
    pub host: &'a Host,
    pub driver: DriverName,
    /// The plugin's store, even if its files don't exist.
    pub store: &'a Store,
    pub directory: &'a Path,
    pub volume_root: &'a Path,
    /// `None` if no plugin has ever run here.
    pub used_store: Option<Store>,
    /// The Node's overrides, as the plugin last saved them.
    pub overrides: NodeOverrides,
    /// With health checks off, the plugin records no faults and ignores the stored ones.
    pub checks_health: bool,
    pub faults: Result<Faults, String>,
    /// The NVML queries and answers of the last call to [`Self::gpus`].
    pub transcript: Transcript,
}

pub struct Gpus {
    pub inventory: Inventory,
    /// The exclusions that match no GPU.
    pub unmatched_exclusions: Vec<String>,
}

impl<'a> Local<'a> {
    /// Fails if this user can't read the plugin's directory, since it is then unknown which GPUs must not be opened.
    pub fn open(
        Installation { host, store, volume_root, checks_health, .. }: &'a Installation,
    ) -> Result<Self, String> {
        let (directory, checks_health) = (&store.directory, *checks_health);
        let has_run = directory.join("claims").try_exists();
        let has_run = has_run
            .map_err(|cause| format!("cannot read {}: {cause}; run this as root", directory.display()))?;
        Ok(Self {
            host,
            driver: store.driver,
            store,
            volume_root,
            used_store: has_run.then(|| store.clone()),
            // Like the plugin, treat a damaged copy as no overrides.
            overrides: store.overrides.read().ok().flatten().unwrap_or_default(),
            checks_health,
            faults: match store.faults.read() {
                _ if !checks_health => Ok(Faults::default()),
                faults => faults.map(Option::unwrap_or_default).map_err(|cause| cause.to_string()),
            },
            transcript: Transcript::default(),
            directory,
        })
    }

    /// Returns `None` if the volumes' directory does not exist, since opening it would create it.
    pub fn volumes(&self) -> Option<driver_volume::Store> {
        Some(self.volume_root.join(node::VOLUMES))
            .filter(|path| path.is_dir())
            .and_then(|path| driver_volume::Store::open(path).ok())
    }

    /// Returns the intact library volume for the driver's version, if the plugin has saved one.
    pub fn volume(&self, driver: Option<&Driver>) -> Option<Volume> {
        self.volumes()?.saved(&self.version(driver)?)
    }

    pub fn version(&self, driver: Option<&Driver>) -> Option<DriverVersion> {
        driver.map(|driver| driver.version().clone()).or_else(|| self.host.search().version)
    }

    /// The path of the NVML library that the plugin uses, or else of the one that it would copy.
    pub fn library(&self, volume: Option<&Volume>, driver: Option<&Driver>) -> Option<PathBuf> {
        let installed =
            || Some(self.host.driver_root.join(driver?.source_of(NVML_LIBRARY)?.strip_prefix("/").ok()?));
        volume.map(|volume| volume.path().join(NVML_LIBRARY)).or_else(installed)
    }

    /// The GPUs that claims have taken for VFIO.
    pub fn passed_through(&self) -> Vec<nvidia::PciAddress> {
        let bindings = self.store.vfio_bindings.all(|| self.host.kernel().boot_id().unwrap_or_default());
        bindings.unwrap_or_default().into_keys().collect()
    }

    /// Opens the GPUs that are not excluded, under the same locks as the plugin's NVML workers. Returns `None` during
    /// maintenance, when an open handle would keep the kernel module from being unloaded.
    pub fn gpus(&self, library: &Path) -> Option<Result<Gpus, Unavailable>> {
        self.overrides.maintenance.is_none().then(|| {
            let nvml = match &self.used_store {
                Some(store) => self.host.nvml().locking_in(store.locks.directory.clone()),
                None => self.host.nvml(),
            };
            let mut exclusions = Exclusions::on(self.host);
            exclusions.entries.clone_from(&self.overrides.excluded);
            exclusions.passed_through = self.passed_through();
            let (_, inventory) = exclusions
                .discover(&nvml.recording_in(&self.transcript), library, &self.host.kernel())
                .map_err(|error| Unavailable::Nvml(library.into(), error))?;
            Ok(Gpus {
                inventory,
                unmatched_exclusions: exclusions.unmatched().into_iter().map(String::from).collect(),
            })
        })
    }
}
