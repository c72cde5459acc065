//! The CDI specs that the plugin has written.

use std::path::{Path, PathBuf};

use cdi::{Format, Spec, SpecDir};
use model::DriverName;
use model::devices::gpu_name;
use node::specs::names;
use nvidia::Inventory;
use store::Store;

use super::finding::{Finding, RESTART, failed, not_installed, ok, unchecked};
use crate::local::Local;

/// The directories that runtimes read by default. The chart's default is the first, and the binary's is the second.
pub const USUAL_DIRECTORIES: [&str; 2] = ["/var/run/cdi", "/etc/cdi"];

pub struct Specs {
    driver: DriverName,
    directory: PathBuf,
}

impl Specs {
    pub fn find(driver: DriverName, directory: Option<&Path>) -> Self {
        let usual = || {
            USUAL_DIRECTORIES
                .iter()
                .map(|path| Self { driver, directory: path.into() })
                .find(|specs| specs.base_file().is_some())
        };
        directory
            .map(|path| Self { driver, directory: path.into() })
            .or_else(usual)
            .unwrap_or(Self { driver, directory: USUAL_DIRECTORIES[0].into() })
    }

    /// The name of the base spec's file, if there is one.
    pub fn base_file(&self) -> Option<String> {
        let files = [Format::Json, Format::Yaml]
            .map(|format| format!("{}.{}", names::base_file(self.driver), format.extension()));
        files.into_iter().find(|name| self.directory.join(name).exists())
    }

    pub fn check(&self, local: &Local<'_>, inventory: Option<&Inventory>) -> Vec<Finding> {
        let Some(store) = &local.used_store else { return not_installed() };
        let specs = SpecDir::new(&self.directory, Format::Json);
        let base = match (
            specs.read(&names::base_file(self.driver)),
            inventory.filter(|inventory| !inventory.gpus.is_empty()),
        ) {
            (Err(error), _) => failed(error, RESTART),
            (Ok(_), None) => unchecked("no GPU answered that the base spec should have"),
            (Ok(None), Some(_)) => failed(format!("{} has no base spec", self.directory.display()), RESTART),
            (Ok(Some(spec)), Some(inventory)) => match flaw(&spec, inventory, local) {
                Some(flaw) => failed(format!("the base spec {flaw}"), RESTART),
                None => {
                    ok(format!("the base spec in {} is valid, and has every GPU", self.directory.display()))
                }
            },
        };
        [base].into_iter().chain(of_claims(&specs, store, local)).collect()
    }
}

fn flaw(spec: &Spec, inventory: &Inventory, local: &Local<'_>) -> Option<String> {
    let edits = &spec.container_edits;
    let volumes = edits.mounts.iter().filter(|mount| mount.container_path == hook::Setup::staged_volume());
    let mut paths = volumes.map(|mount| &mount.host_path).chain(edits.hooks.iter().map(|hook| &hook.path));
    let uvm = edits.device_nodes.iter().find(|node| node.path.ends_with("nvidia-uvm")).map(|node| node.major);
    let majors = uvm.zip(local.host.kernel().majors().named("nvidia-uvm").map(i64::from));
    if let Some(gpu) = inventory.gpus.iter().find(|gpu| spec.device(&gpu.uuid).is_none()) {
        Some(format!("lacks {}", gpu_name(gpu)))
    } else if let Some(path) = paths.find(|path| !path.exists()) {
        Some(format!("names {}, which does not exist", path.display()))
    } else {
        let (written, real) = majors.filter(|(written, real)| written != real)?;
        Some(format!("gives nvidia-uvm the major {written}, but the kernel's is {real}"))
    }
}

/// Checks that each prepared claim has its spec, without which a container can't restart. Claims from before a reboot
/// are skipped, since their next prepare writes the spec.
fn of_claims(specs: &SpecDir, store: &Store, local: &Local<'_>) -> Vec<Finding> {
    let boot_id = local.host.kernel().boot_id().unwrap_or_default();
    let check = |uid: String| {
        let record = store.claims.read(&uid).ok()??;
        (record.boot_id == boot_id && record.is_complete() && !store.pending_releases.contains(&uid))
            .then_some(())?;
        match specs.read(&names::claim_file(store.driver, &uid)) {
            Ok(Some(_)) => None,
            Ok(None) => {
                Some(failed(format!("claim {} is prepared, but has no spec", record.title()), RESTART))
            }
            Err(error) => Some(failed(error, RESTART)),
        }
    };
    store
        .claims
        .uids()
        .map_or_else(|error| vec![unchecked(error)], |uids| uids.into_iter().filter_map(check).collect())
}
