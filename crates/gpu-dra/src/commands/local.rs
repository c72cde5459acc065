//! What `doctor` and `devices` share: a look at the plugin's files and at the GPUs that changes neither.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use driver_volume::{Driver, DriverVersion, Root, Store, Volume};
use nvidia::{Inventory, Transcript};
use serde::de::DeserializeOwned;

use crate::claims::Ledger;
use crate::cli::{NodeOptions, PlaceOptions};
use crate::faults::Faults;
use crate::node::{Exclusions, NVML_LIBRARY, Unavailable};
use crate::overrides::NodeOverrides;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub struct Local<'a> {
    pub node: &'a NodeOptions,
    pub directory: PathBuf,
    pub volume_root: PathBuf,
    /// `None` if no plugin has ever run here.
    pub ledger: Option<Ledger>,
    /// As the plugin last saw them.
    pub overrides: NodeOverrides,
    /// Otherwise the plugin records no faults, and ignores those that it has.
    pub checks_health: bool,
    pub faults: Result<Faults, String>,
    /// Of the last call to [`Self::gpus`].
    pub transcript: Transcript,
}

pub struct Gpus {
    pub inventory: Inventory,
    /// The exclusions that match no GPU.
    pub strays: Vec<String>,
}

impl<'a> Local<'a> {
    /// Fails if the plugin's directory is closed to this user, who then can't know which GPUs to leave alone.
    pub fn open(node: &'a NodeOptions, places: &PlaceOptions) -> Result<Self, String> {
        let (directory, checks_health) = (places.plugin_directory(), places.feature_gates.health_check());
        let has_run = directory.join("claims").try_exists();
        let has_run = has_run
            .map_err(|cause| format!("cannot read {}: {cause}; run this as root", directory.display()))?;
        Ok(Self {
            node,
            volume_root: places.volume_root(node),
            ledger: has_run.then(|| Ledger::at(&directory)),
            // The plugin, too, takes a damaged copy for none.
            overrides: read(&directory, "wishes.json").unwrap_or_default(),
            checks_health,
            faults: if checks_health { read(&directory, "faults.json") } else { Ok(Faults::default()) },
            transcript: Transcript::default(),
            directory,
        })
    }

    /// `None` if there is none yet: opening it would make it.
    pub fn store(&self) -> Option<Store> {
        Some(self.volume_root.join("volumes"))
            .filter(|path| path.is_dir())
            .and_then(|path| Store::open(path).ok())
    }

    /// The whole volume of the loaded module, or else of the driver's files.
    pub fn volume(&self, driver: Option<&Driver>) -> Option<Volume> {
        self.store()?.saved(&self.version(driver)?)
    }

    pub fn version(&self, driver: Option<&Driver>) -> Option<DriverVersion> {
        driver.map(|driver| driver.version().clone()).or_else(|| self.node.search().version)
    }

    /// The NVML that the plugin uses, or the one that it would copy.
    pub fn library(&self, volume: Option<&Volume>, driver: Option<&Driver>) -> Option<PathBuf> {
        let installed =
            || Some(self.node.driver_root().join(driver?.source_of(NVML_LIBRARY)?.strip_prefix("/").ok()?));
        volume.map(|volume| volume.path().join(NVML_LIBRARY)).or_else(installed)
    }

    /// Opens the GPUs that are not excluded, in turn with the plugin's workers. `None` during maintenance,
    /// when an open handle would keep the module from being unloaded.
    pub fn gpus(&self, library: &Path) -> Option<Result<Gpus, Unavailable>> {
        self.overrides.maintenance.is_none().then(|| {
            let nvml = match &self.ledger {
                Some(ledger) => self.node.nvml().locking_in(ledger.lock_directory()),
                None => self.node.nvml(),
            };
            let mut exclusions = Exclusions::default();
            exclusions.entries.clone_from(&self.overrides.excluded);
            let (_, inventory) = exclusions
                .discover(&nvml.recording_in(&self.transcript), library, &self.node.kernel())
                .map_err(|error| Unavailable::Nvml(library.into(), error))?;
            Ok(Gpus { inventory, strays: exclusions.strays().into_iter().map(String::from).collect() })
        })
    }
}

fn read<T: DeserializeOwned + Default>(directory: &Path, name: &str) -> Result<T, String> {
    let parse = || -> io::Result<T> {
        Ok(serde_json::from_slice(&Root::open(directory)?.read(name, MAX_FILE_BYTES)?)?)
    };
    match parse() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        other => other.map_err(|cause| format!("cannot read {}: {cause}", directory.join(name).display())),
    }
}
