//! What gpu-dra needs of a cluster, which `doctor` and `preflight` check.

use k8s_openapi::apimachinery::pkg::version::Info;

/// The first minor version of Kubernetes that serves `resource.k8s.io/v1`.
pub const FIRST_MINOR: u64 = 34;
/// The minor and patch version of the first kubelet that does not deadlock after 30 idle minutes.
pub const FIRST_SOUND_KUBELET: (u64, u64) = (34, 2);
/// The DeviceClasses that the chart makes whenever it serves GPUs.
pub const CLASSES: [&str; 2] = ["gpu.nvidia.com", "mig.nvidia.com"];

/// The API server's minor version. Managed clusters append a `+` to the number.
pub fn minor_of(version: &Info) -> Option<u64> {
    version.minor.trim_end_matches('+').parse().ok()
}
