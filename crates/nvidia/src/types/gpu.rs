//! One physical GPU, as NVML and sysfs describe it.

use serde::{Deserialize, Serialize};

use super::device_node::DeviceNumber;
use super::error::NvmlError;
use super::mig::{Mig, Partition};
use super::pci::PciAddress;

/// The highest device minor of a GPU. Higher minors belong to the control nodes.
pub(crate) const MAX_MINOR: u32 = 253;

/// One physical GPU. A field is `None` if NVML or sysfs does not report it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// `GPU-`, then letters, digits and dashes.
    pub uuid: String,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    /// NVML's index for the GPU, which may differ from the minor.
    pub index: u32,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub product_name: Option<String>,
    /// Such as `Nvidia` or `GeForce`.
    pub brand: Option<&'static str>,
    /// Such as `Hopper`.
    pub architecture: Option<&'static str>,
    /// The CUDA compute capability: major and minor.
    pub compute_capability: Option<(i32, i32)>,
    /// The GPU's total memory.
    pub memory_bytes: Option<u64>,
    /// How the GPU addresses system memory: `None`, `HMM` or `ATS`.
    pub addressing_mode: Option<&'static str>,
    /// The state of row remapping. `None` if the query failed.
    pub remap: Option<Remap>,
    /// Whether the GPU registers with a fabric manager, as on NVSwitch systems from Hopper on.
    pub has_fabric: bool,
    /// The GPU's place on its baseboard, by which the fabric manager knows it.
    pub module_id: Option<u32>,
    /// Set if the GPU has not registered with its NVLink fabric, so that CUDA can't start on it.
    pub unregistered: Option<Unregistered>,
    /// The MIG mode, profiles and instances.
    pub mig: Mig,
    /// The MIG devices that a container can be given.
    pub partitions: Vec<Partition>,
    /// The GPU's PCI address.
    pub pci_address: Option<PciAddress>,
    /// The PCIe root complex, such as `pci0000:00`.
    pub pcie_root: Option<String>,
    /// The NUMA node that the GPU is attached to.
    pub numa_node: Option<u32>,
    /// Names a set of this node's GPUs in which NVLink joins every pair. `None` without a peer, as in MIG
    /// mode.
    pub nvlink_group: Option<String>,
    /// The addresses at the far ends of the GPU's active NVLinks, other than those of switches.
    pub nvlink_neighbours: Vec<PciAddress>,
    /// Whether the GPU has an active NVLink to an NVSwitch.
    pub is_switched: bool,
    /// The GPU's nodes in `/dev/dri`.
    pub drm_nodes: Vec<(String, DeviceNumber)>,
}

/// How far a GPU has come in replacing the bad rows of its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remap {
    /// No bad row is in use, or the card does not remap rows.
    Clear,
    /// Unknown, because NVML does not report row remapping in MIG mode.
    Unknown,
    /// The GPU's next reset replaces a bad row.
    Pending,
    /// A bad row could not be replaced.
    Failed,
}

/// Why CUDA can't start on a GPU of an NVSwitch system that otherwise looks healthy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unregistered {
    /// The fabric manager has not registered the GPU yet.
    #[error("it has not yet registered with the NVLink fabric")]
    Starting,
    /// Registration failed with this NVML error code.
    #[error("it failed to register with the NVLink fabric, with NVML error {0}")]
    Failed(u32),
    /// The query for the registration state failed.
    #[error("it does not tell whether it has registered with the NVLink fabric ({0})")]
    Unknown(NvmlError),
}
