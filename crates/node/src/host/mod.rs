//! Where the host's files are, and what else runs on it.

mod container_runtime;
pub mod cri;
pub mod fabric_manager;
pub mod pod_cgroups;
pub mod pod_logs;
mod processes;
mod settings;
pub mod sockets;

pub use container_runtime::Runtime;
pub use processes::{flag_value, host_processes, pod_of, pod_of_cgroup, pods_of_processes, processes};
pub use settings::{Host, HostSocket};
