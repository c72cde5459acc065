//! What else runs on the node, as its `/proc` shows it.

mod container_runtime;
pub mod cri;
pub mod fabric_manager;
pub mod pod_logs;
mod processes;

pub use container_runtime::Runtime;
pub use processes::{flag_value, host_processes, pod_of, pod_of_cgroup, processes};
