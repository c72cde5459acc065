//! One physical GPU, as NVML and sysfs describe it.

use serde::{Deserialize, Serialize};

use super::device_node::DeviceNumber;
use super::error::NvmlError;
use super::mig::{Mig, Partition};
use super::pci::PciAddress;

/// The minors above this belong to the control nodes.
pub(crate) const MAX_MINOR: u32 = 253;

/// One physical GPU. A field is `None` where the card does not tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// `GPU-`, then letters, digits and dashes.
    pub uuid: String,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    /// NVML's number for it, which need not be the minor.
    pub index: u32,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub product_name: Option<String>,
    /// Such as `Nvidia` or `GeForce`.
    pub brand: Option<&'static str>,
    /// Such as `Hopper`.
    pub architecture: Option<&'static str>,
    /// Major and minor.
    pub compute_capability: Option<(i32, i32)>,
    /// All of its memory.
    pub memory_bytes: Option<u64>,
    /// How it reaches system memory: `None`, `HMM` or `ATS`.
    pub addressing_mode: Option<&'static str>,
    /// Whether bad rows of its memory are still in use. `None` if the card could tell, but did not.
    pub remap: Option<Remap>,
    /// Whether it registers with a fabric manager, as on NVSwitch systems from Hopper on.
    pub has_fabric: bool,
    /// Why its NVLink fabric keeps CUDA from starting on it.
    pub unregistered: Option<Unregistered>,
    /// How it can be partitioned, and how it is.
    pub mig: Mig,
    /// Those of its compute instances that a container can be given.
    pub partitions: Vec<Partition>,
    /// Its place on the bus.
    pub pci_address: Option<PciAddress>,
    /// Its root complex, such as `pci0000:00`.
    pub pcie_root: Option<String>,
    /// Its NUMA node.
    pub numa_node: Option<u32>,
    /// Equal for GPUs of this node of which any two are joined by NVLink. `None` without a peer, as in MIG mode.
    pub nvlink_group: Option<String>,
    /// Its nodes in `/dev/dri`.
    pub drm_nodes: Vec<(String, DeviceNumber)>,
}

/// How far a GPU has come in replacing the bad rows of its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remap {
    /// No bad row is in use, or the card does not remap rows.
    Settled,
    /// NVML does not say while the GPU is partitioned.
    Untold,
    /// Its next reset replaces one.
    Pending,
    /// One could not be replaced.
    Failed,
}

/// Why CUDA can't start on a GPU of an NVSwitch system, although NVML shows it well.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unregistered {
    /// The fabric manager has not got to it.
    #[error("it has not yet registered with the NVLink fabric")]
    Starting,
    /// The fabric manager has turned it down, with this NVML error.
    #[error("it failed to register with the NVLink fabric, with NVML error {0}")]
    Failed(u32),
    /// NVML does not say.
    #[error("it does not tell whether it has registered with the NVLink fabric ({0})")]
    Unknown(NvmlError),
}
