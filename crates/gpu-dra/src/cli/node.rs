//! Flags of every command that looks at a node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use driver_volume::{DriverVersion, Root, Search};
use nvidia::{Deadlines, Kernel, Nvml};

use crate::node::ExtraModule;

const USUAL_CONTAINER_DRIVER_ROOT: &str = "/driver-root";

#[derive(Args, Clone, Debug)]
pub struct NodeOptions {
    /// The driver's root on the host: /run/nvidia/driver with the GPU Operator [default: /]
    #[arg(long, env = "NVIDIA_DRIVER_ROOT", alias = "host_driver-root", value_name = "DIR", value_parser = absolute)]
    nvidia_driver_root: Option<PathBuf>,
    /// The same directory as this process sees it [default: /driver-root if that exists, else as on the host]
    #[arg(long, env = "DRIVER_ROOT_CTR_PATH", value_name = "DIR", value_parser = absolute)]
    container_driver_root: Option<PathBuf>,
    /// The host directory that holds the driver's dev [default: the driver's root if it has a dev, else /]
    #[arg(long, env = "NVIDIA_DEV_ROOT", value_name = "DIR", value_parser = absolute)]
    pub nvidia_dev_root: Option<PathBuf>,
    /// The host's root, where a container has it mounted
    #[arg(long, env = "HOST_ROOT", default_value = "/host-root", value_name = "DIR", value_parser = absolute)]
    pub host_root: PathBuf,
    /// The kernel's /proc
    #[arg(long, env = "PROC_ROOT", default_value = "/proc", value_name = "DIR")]
    proc_root: PathBuf,
    /// The kernel's /sys
    #[arg(long, env = "SYS_ROOT", default_value = "/sys", value_name = "DIR")]
    sys_root: PathBuf,
    /// More directories inside the driver's root to search for its files
    #[arg(long, env = "DRIVER_SEARCH_PATH", value_delimiter = ':', value_name = "DIR:DIR")]
    driver_search_path: Vec<PathBuf>,
    /// Host daemons whose sockets containers get
    #[arg(long, env = "HOST_SOCKETS", value_delimiter = ',', value_name = "LIST")]
    pub host_sockets: Vec<HostSocket>,
    /// Kernel modules whose device nodes containers get too
    #[arg(long, env = "EXTRA_DEVICE_NODES", value_delimiter = ',', value_name = "LIST", ignore_case = true)]
    pub extra_device_nodes: Vec<ExtraModule>,
    /// Seconds that one GPU's NVML queries may take. Initialisation and MIG changes get six times as long
    #[arg(long, env = "NVML_TIMEOUT", default_value_t = 20, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=600))]
    nvml_timeout: u64,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum HostSocket {
    Persistenced,
    Fabricmanager,
}

impl NodeOptions {
    pub fn host_driver_root(&self) -> PathBuf {
        let older_variable = || std::env::var("HOST_DRIVER_ROOT").ok().and_then(|path| absolute(&path).ok());
        self.nvidia_driver_root.clone().or_else(older_variable).unwrap_or("/".into())
    }

    /// The driver's root, as this process sees it.
    pub fn driver_root(&self) -> PathBuf {
        let usual = || Some(PathBuf::from(USUAL_CONTAINER_DRIVER_ROOT)).filter(|path| path.is_dir());
        self.container_driver_root.clone().or_else(usual).unwrap_or_else(|| self.host_driver_root())
    }

    /// A host path, as this process sees it.
    pub fn through_host_root(&self, host_path: &Path) -> PathBuf {
        match host_path.strip_prefix("/") {
            Ok(relative) if self.host_root.is_dir() => self.host_root.join(relative),
            _ => host_path.into(),
        }
    }

    /// The same, with its links followed as the host would follow them, if it exists.
    pub fn resolve_on_host(&self, host_path: &Path) -> PathBuf {
        let found =
            Root::open(&self.through_host_root("/".as_ref())).and_then(|host| host.resolve(host_path));
        self.through_host_root(found.as_ref().map_or(host_path, |entry| entry.path()))
    }

    /// Where this process sees the driver's nodes, and the way from its paths to the host's.
    pub fn dev_directory(&self) -> (PathBuf, cdi::RootTransform) {
        let (root, host_root) = (self.driver_root(), self.host_driver_root());
        let (dev, host_dev) = match &self.nvidia_dev_root {
            Some(dev_root) => (self.through_host_root(dev_root).join("dev"), dev_root.join("dev")),
            None if root.join("dev").is_dir() => (root.join("dev"), host_root.join("dev")),
            None => (self.through_host_root("/dev".as_ref()), "/dev".into()),
        };
        (dev.clone(), cdi::RootTransform::new(cdi::Side::Host, root, host_root).and(dev, host_dev))
    }

    pub fn mps_directory(&self, path: &Path) -> mps::Directory {
        mps::Directory::new(path, &self.proc_root)
    }

    pub fn kernel(&self) -> Kernel {
        Kernel::new(&self.proc_root, &self.sys_root)
    }

    /// A search for the files of the loaded module, or of any driver if none is loaded.
    pub fn search(&self) -> Search {
        let kernel = self.kernel();
        let mut search = Search::new(self.driver_root());
        search.version = kernel.module_version().and_then(|version| DriverVersion::parse(&version));
        search.extra_directories =
            self.driver_search_path.iter().cloned().chain(kernel.firmware_directory()).collect();
        search
    }

    pub fn nvml(&self) -> Nvml {
        let query = Duration::from_secs(self.nvml_timeout);
        Nvml::new(crate::THIS_PROGRAM, vec!["nvml-worker".into()], Deadlines { slow: 6 * query, query })
    }
}

/// These paths end up in CDI specs, which other processes read.
pub fn absolute(text: &str) -> Result<PathBuf, String> {
    std::path::absolute(text).map(|path| path.components().collect()).map_err(|error| error.to_string())
}
