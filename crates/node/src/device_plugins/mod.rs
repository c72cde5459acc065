//! NVIDIA's device plugin and the Go driver, which would hand out the same GPUs as this driver.
//!
//! A live socket says that a device plugin runs, and the kubelet's checkpoint what it offers and what pods
//! have of it. One whose socket is away may be restarting, so it keeps its GPUs until it is gone for good.

mod checkpoint;
mod device_id;
mod finder;
mod found;
mod sockets;
#[cfg(test)]
mod tests;

pub use checkpoint::is_gpu_resource;
pub use finder::DevicePluginFinder;
pub use found::{Conflict, DevicePlugins};
pub use sockets::{go_driver, live_sockets};
