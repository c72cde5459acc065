//! What each of gpu-dra's commands runs in: the supervisor of its tasks, the signal to stop, its cluster and its output.

pub mod cluster;
pub mod output;
mod signals;
pub mod supervisor;

pub use signals::{Stop, run};
pub use supervisor::Fatal;

/// The running binary, even after its file was replaced.
pub const THIS_PROGRAM: &str = "/proc/self/exe";
