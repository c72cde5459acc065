//! The error of every NVML request.

use std::time::Duration;

/// How many unkillable workers, stuck on no particular GPU, stop new workers from starting. More would only
/// pile up.
pub(crate) const MAX_STUCK_WORKERS: usize = 2;

/// Why NVML gave no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NvmlError {
    /// NVML returned an error.
    #[error("{0}")]
    Refused(String),
    /// The call did not return before its deadline.
    #[error("no answer within {0:?}")]
    Hung(Duration),
    /// Another worker held a needed lock for too long.
    #[error("other NVML work on this node did not end within {0:?}")]
    Busy(Duration),
    /// The worker was preempted, because its open handles would block a MIG mode change.
    #[error("the NVML worker was stopped for a MIG mode change")]
    Preempted,
    /// The worker crashed, or could not be started.
    #[error("the NVML worker failed: {0}")]
    Worker(String),
    /// Earlier workers ignore even `SIGKILL`.
    #[error("{MAX_STUCK_WORKERS} earlier calls are stuck in the kernel; reset the GPU or reboot")]
    Stuck,
}

impl NvmlError {
    /// Whether the text of an error says that the GPU has fallen off the bus.
    pub fn means_gpu_is_lost(text: &str) -> bool {
        text.ends_with(&nvml_wrapper::error::NvmlError::GpuLost.to_string())
    }
}
