//! Flags of every command that scans a node.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use node::host::HostSocket;
use node::{ExtraModule, Host};

use super::values::{absolute, one_of};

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
    nvidia_dev_root: Option<PathBuf>,
    /// The host's root, where a container has it mounted
    #[arg(long, env = "HOST_ROOT", default_value = "/host-root", value_name = "DIR", value_parser = absolute)]
    host_root: PathBuf,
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
    #[arg(value_parser = one_of([("persistenced", "", HostSocket::Persistenced), ("fabricmanager", "", HostSocket::Fabricmanager)]))]
    host_sockets: Vec<HostSocket>,
    /// Kernel modules whose device nodes containers get too
    #[arg(long, env = "EXTRA_DEVICE_NODES", value_delimiter = ',', value_name = "LIST", ignore_case = true)]
    #[arg(value_parser = one_of([
        ("gdrcopy", "/dev/gdrdrv", ExtraModule::Gdrcopy),
        ("gds", "/dev/nvidia-fs*, for GPUDirect Storage", ExtraModule::Gds),
    ]))]
    extra_device_nodes: Vec<ExtraModule>,
    /// Use only the GPUs whose device nodes exist, as on the nodes of nvkind
    #[arg(long, env = "MASK_NVIDIA_DRIVER_PARAMS")]
    mask_nvidia_driver_params: bool,
    /// Seconds that one GPU's NVML queries may take. Initialisation and MIG changes get six times as long
    #[arg(long, env = "NVML_TIMEOUT", default_value_t = 20, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=600))]
    nvml_timeout: u64,
}

impl From<NodeOptions> for Host {
    fn from(flags: NodeOptions) -> Self {
        let older_variable = || std::env::var("HOST_DRIVER_ROOT").ok().and_then(|path| absolute(&path).ok());
        let host_driver_root = flags.nvidia_driver_root.or_else(older_variable).unwrap_or("/".into());
        let usual = || Some(PathBuf::from(USUAL_CONTAINER_DRIVER_ROOT)).filter(|path| path.is_dir());
        Self {
            driver_root: flags
                .container_driver_root
                .or_else(usual)
                .unwrap_or_else(|| host_driver_root.clone()),
            host_driver_root,
            dev_root: flags.nvidia_dev_root,
            host_root: flags.host_root,
            proc_root: flags.proc_root,
            sys_root: flags.sys_root,
            driver_search_path: flags.driver_search_path,
            host_sockets: flags.host_sockets,
            extra_device_nodes: flags.extra_device_nodes,
            only_gpus_with_nodes: flags.mask_nvidia_driver_params,
            nvml_timeout: Duration::from_secs(flags.nvml_timeout),
        }
    }
}
