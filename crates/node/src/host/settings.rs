//! Where the host's files are, as this process sees them, and what the operator has chosen for containers.

use std::path::{Path, PathBuf};
use std::time::Duration;

use driver_volume::{DriverVersion, Root, Search};
use nvidia::{Deadlines, Kernel, Nvml};

use crate::device_nodes::ExtraModule;

#[derive(Clone, Debug)]
pub struct Host {
    /// The driver's root on the host.
    pub host_driver_root: PathBuf,
    /// `host_driver_root` as this process sees it.
    pub driver_root: PathBuf,
    /// The host directory that holds the driver's `dev`, if the operator has named one.
    pub dev_root: Option<PathBuf>,
    /// Where the host's root is mounted in the plugin's container. This path does not exist when running on the host.
    pub host_root: PathBuf,
    pub proc_root: PathBuf,
    pub sys_root: PathBuf,
    pub driver_search_path: Vec<PathBuf>,
    pub host_sockets: Vec<HostSocket>,
    pub extra_device_nodes: Vec<ExtraModule>,
    /// Whether the GPUs without a device node belong to another node, as when several kind nodes share a machine.
    pub only_gpus_with_nodes: bool,
    /// The time limit for one GPU's NVML queries.
    pub nvml_timeout: Duration,
}

/// A host daemon whose socket containers may get.
#[derive(Clone, Copy, Debug)]
pub enum HostSocket {
    Persistenced,
    Fabricmanager,
}

impl Host {
    /// A host path, as this process sees it.
    pub fn through_host_root(&self, host_path: &Path) -> PathBuf {
        match host_path.strip_prefix("/") {
            Ok(relative) if self.host_root.is_dir() => self.host_root.join(relative),
            _ => host_path.into(),
        }
    }

    /// Like [`Self::through_host_root`], but if the path exists, its symlinks are resolved as on the host.
    pub fn resolve_on_host(&self, host_path: &Path) -> PathBuf {
        let found =
            Root::open(&self.through_host_root("/".as_ref())).and_then(|host| host.resolve(host_path));
        self.through_host_root(found.as_ref().map_or(host_path, |entry| entry.path()))
    }

    /// Returns the driver's `dev` directory as this process sees it, and the mapping from this process's paths to the
    /// host's.
    pub fn dev_directory(&self) -> (PathBuf, cdi::RootTransform) {
        let (root, host_root) = (self.driver_root.clone(), self.host_driver_root.clone());
        let (dev, host_dev) = match &self.dev_root {
            Some(dev_root) => (self.through_host_root(dev_root).join("dev"), dev_root.join("dev")),
            None if root.join("dev").is_dir() => (root.join("dev"), host_root.join("dev")),
            None => (self.through_host_root("/dev".as_ref()), "/dev".into()),
        };
        (dev.clone(), cdi::RootTransform::new(cdi::Side::Host, root, host_root).and(dev, host_dev))
    }

    pub fn kernel(&self) -> Kernel {
        Kernel::new(&self.proc_root, &self.sys_root)
    }

    /// Builds a search for the driver files that match the loaded kernel module, or for any version if none is loaded.
    pub fn search(&self) -> Search {
        let kernel = self.kernel();
        let mut search = Search::new(self.driver_root.clone());
        search.version = kernel.module_version().and_then(|version| DriverVersion::parse(&version));
        search.extra_directories =
            self.driver_search_path.iter().cloned().chain(kernel.firmware_directory()).collect();
        search
    }

    pub fn nvml(&self) -> Nvml {
        let query = self.nvml_timeout;
        Nvml::new(process::THIS_PROGRAM, vec!["nvml-worker".into()], Deadlines { slow: 6 * query, query })
    }
}
