//! What both MPS programs need.

use std::path::PathBuf;

pub fn pipe_directory() -> PathBuf {
    std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into()).into()
}

/// Prints a line as the real programs do, but with the time in seconds.
pub fn log(role: &str, message: &str) {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    println!("[{now:.3} {role} {}] {message}", std::process::id());
}
