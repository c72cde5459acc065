//! The node's current state: its NVIDIA driver, GPUs and device nodes, and what else runs on it.
//!
//! A [`Scanner`] reads the host into an immutable [`NodeSnapshot`]. A late driver, an upgrade and a lost GPU are all
//! one case: the snapshot goes stale, and another scan replaces it. The base CDI spec follows the latest snapshot.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod containers;
pub mod device_metadata;
mod device_nodes;
pub mod device_plugins;
mod exclusions;
pub mod fabric;
mod fabric_manager;
pub mod gpu_processes;
mod holdings;
pub mod host;
mod host_dev;
mod in_root;
mod scanner;
mod snapshot;
pub mod specs;
mod unavailable;
pub mod vfio;
mod volume;

pub use device_nodes::{DeviceNode, DeviceNodes, ExtraModule, number_of};
pub use exclusions::Exclusions;
pub use fabric_manager::FabricManager;
pub use holdings::add_holdings;
pub use host::Host;
pub use host_dev::make as make_device_node;
pub use in_root::exec_in_root;
pub use scanner::{HOOK_FILE, MPS_DAEMONS, Scan, Scanner, VOLUMES, hook_source};
pub use snapshot::{NVML_LIBRARY, NodeSnapshot, NodeState};
pub use unavailable::Unavailable;
