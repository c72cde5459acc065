//! Detects NVIDIA's device plugin and the Go driver, which would allocate the same GPUs as this driver.
//!
//! A live socket shows that a device plugin is running. The kubelet's checkpoint shows which GPUs it advertises and
//! which pods have them. A plugin whose socket is missing may be restarting, so it keeps its GPUs until it is gone for
//! good.

mod checkpoint;
mod device_id;
mod finder;
mod found;
#[cfg(test)]
mod tests;

pub use checkpoint::is_gpu_resource;
pub use device_id::GpuIds;
pub use finder::DevicePluginFinder;
pub use found::{Conflict, DevicePlugins};
