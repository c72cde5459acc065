//! What the tests of shared GPUs look at.

use e2e::Cluster;

/// Prints the host's PID of a container's MPS daemon, or nothing between two of them.
pub const DAEMON_PID: &str = "cat $CUDA_MPS_PIPE_DIRECTORY/nvidia-cuda-mps-control.pid || true";

/// Each simulated GPU's compute mode and time slice.
pub fn settings(cluster: &Cluster, gpus: u32) -> Vec<String> {
    (0..gpus).map(|gpu| cluster.simulate("settings", &format!("--gpu {gpu}"))).collect()
}

/// What a container's MPS daemon answers, or the complaint that there is none.
pub fn ask_daemon(cluster: &Cluster, container: &str, lines: &str) -> String {
    cluster.exec(container, &format!("echo '{lines}' | nvidia-cuda-mps-control 2>&1 || true"))
}
