//! What the driver's parts and its commands tell each other through the cluster's objects.

#![expect(missing_docs, reason = "only this workspace uses the module, so a comment must add something")]

mod compute_domain;
pub mod domain_names;
mod driver_name;
pub mod prerequisites;
mod taints;
pub mod usage;
pub mod withheld;

pub use compute_domain::{ComputeDomain, DomainStatus, NodeStatus, Readiness};
pub use driver_name::DriverName;
pub use taints::{FAULT_KINDS, is_about_health, tolerates};

/// The container of the plugin's pod that serves GPUs.
pub const GPU_CONTAINER: &str = "gpus";

/// The start of each VFIO device's name.
pub const VFIO_PREFIX: &str = "gpu-vfio-";

pub fn is_vfio(device: &str) -> bool {
    device.starts_with(VFIO_PREFIX)
}
