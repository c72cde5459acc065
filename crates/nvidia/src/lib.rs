//! The node's NVIDIA hardware, from NVML, `/proc` and `/sys`.
//!
//! NVML is never loaded into the calling process. A call into an unhealthy driver can hang for good, a
//! loaded library can't be swapped after an upgrade, and open handles block a GPU reset. So [`Nvml`]
//! runs it in a child, which the program provides by calling [`serve_worker`].

mod fabric;
mod health_monitor;
mod inventory;
mod kernel;
mod kernel_log;
mod mig;
mod nvlink;
mod nvml;
mod pci;
mod recovery;
mod settings;
mod usage;

pub use fabric::{Channels, Fabric, Unregistered};
pub use health_monitor::{HealthEvent, HealthMonitor};
pub use inventory::{Gpu, Inventory, Remap};
pub use kernel::{Capability, DeviceNumber, Kernel, Majors};
pub use kernel_log::{KernelLog, Logged};
pub use mig::{
    ComputeInstance, Effort, GpuInstance, Mig, MigEditor, MigError, MigProfile, Partition, Placement,
    Resources,
};
pub use nvml::{Deadlines, Exchange, Nvml, NvmlError, Transcript, serve_worker};
pub use pci::PciAddress;
pub use recovery::RecoveryAction;
pub use settings::{ComputeMode, SettingError, Settings, TimeSlice};
pub use usage::{GpuUsage, Memory, PartitionUsage, ProcessUsage, Utilization};
