//! The node's NVIDIA hardware, from NVML, `/proc` and `/sys`.
//!
//! NVML is never loaded into the calling process: a call into an unhealthy driver can hang forever, a loaded
//! library can't be swapped after an upgrade, and open handles block a GPU reset. [`Nvml`] runs NVML in a
//! child process instead, which the program provides by calling [`serve_worker`].
//!
//! Imports run one way. `types` is plain data, `kernel` reads `/proc` and `/sys`, `nvml` runs the workers,
//! and the other modules combine those three.

mod describe;
mod fabric;
mod health_monitor;
mod inventory;
mod kernel;
mod mig_editor;
pub mod nvfm;
mod nvlink;
mod nvml;
mod reset;
mod settings;
mod timeout_pause;
mod types;
mod usage;

pub use fabric::{Channels, Fabric};
pub use health_monitor::{HealthEvent, HealthMonitor};
pub use inventory::Inventory;
pub use kernel::{Kernel, KernelLog, Logged, Majors};
pub use mig_editor::{Effort, MigEditor, MigError};
pub use nvml::{Deadlines, Exchange, Nvml, Transcript, serve_worker};
pub use reset::{ClosedGpus, ResetError, verify_reset, while_closed};
pub use settings::{SettingError, Settings};
pub use types::{
    Bounds, Capability, ComputeInstance, ComputeMode, DeviceNumber, Gpu, GpuInstance, IommuGroup, Memory,
    Mig, MigProfile, NvmlError, Partition, PartitionUsage, PciAddress, PciDetails, PciDriver, PciGpu,
    Placement, PowerChange, PowerRanges, ProcessUsage, RecoveryAction, Remap, Resources, TimeSlice,
    Unregistered, Utilization, VfioNodes,
};
pub use usage::GpuUsage;
