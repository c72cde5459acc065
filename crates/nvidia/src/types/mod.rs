//! Plain data. These modules do no I/O and import nothing else from this crate.

mod device_node;
mod error;
mod gpu;
mod mig;
mod passthrough;
mod pci;
mod power;
mod recovery;
mod settings;
mod usage;

pub use device_node::{Capability, DeviceNumber};
pub(crate) use error::MAX_STUCK_WORKERS;
pub use error::NvmlError;
pub(crate) use gpu::MAX_MINOR;
pub use gpu::{Gpu, Remap, Unregistered};
pub(crate) use mig::profile_name;
pub use mig::{ComputeInstance, GpuInstance, Mig, MigProfile, Partition, Placement, Resources};
pub use passthrough::{IommuGroup, PciDetails, VfioNodes};
pub use pci::{PciAddress, PciDriver, PciGpu};
pub use power::{Bounds, PowerChange, PowerRanges};
pub use recovery::RecoveryAction;
pub use settings::{ComputeMode, TimeSlice};
pub use usage::{Memory, PartitionUsage, ProcessUsage, Utilization};
