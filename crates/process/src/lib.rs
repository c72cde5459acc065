//! The runtime that gpu-dra's commands share: task supervision, stop signals, child processes, the cluster connection and metrics ports.

pub mod child;
pub mod cluster;
pub mod http;
mod signals;
pub mod supervisor;

pub use signals::{Stop, run};
pub use supervisor::Fatal;

/// A path to the running binary that works even after its file was replaced.
pub const THIS_PROGRAM: &str = "/proc/self/exe";
