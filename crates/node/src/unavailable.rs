//! Why a node has no GPU to hand out.

use std::path::PathBuf;

use driver_volume::StoreError;
use nvidia::NvmlError;

#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error(
        "{0}\nIf the driver is installed elsewhere, set --nvidia-driver-root (Helm: nvidiaDriverRoot) or \
         --driver-search-path"
    )]
    NoDriver(Box<driver_volume::NotFound>),
    #[error(transparent)]
    Unsupported(#[from] driver_volume::Unsupported),
    #[error(
        "the loaded kernel module is version {loaded}, but the driver's files are {installed}, and no copy of \
         {loaded} is saved; reload the module, or install the matching files"
    )]
    Mismatch { loaded: String, installed: String },
    #[error("the driver has no libcuda; install the package that has it")]
    NoCuda,
    #[error("the library volume: {0}")]
    Volume(#[from] StoreError),
    #[error("NVML at {0}: {1}")]
    Nvml(PathBuf, NvmlError),
    #[error("CUDA needs the nvidia-uvm module, which is not loaded: {0}. Run `modprobe nvidia-uvm` at boot")]
    NoUvm(String),
    #[error("cannot find the numbers of /dev/nvidiactl: /proc/devices lists no driver, and {0} is no device")]
    NoControlNode(PathBuf),
}
