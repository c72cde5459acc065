//! NVML's events.

use super::state::State;

/// Stands in for `/dev/kmsg`, below the node's root. A reboot replaces it.
pub const KERNEL_LOG: &str = "dev/kmsg";

/// `nvmlEventTypeXidCriticalError`.
pub const XID: u64 = 0x8;
/// `nvmlEventTypeGpuUnavailableError`.
pub const UNAVAILABLE: u64 = 0x4000;
/// `nvmlEventTypeGpuRecoveryAction`.
pub const RECOVERY_ACTION: u64 = 0x8000;

/// An event that the driver has raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Its GPU's index.
    pub gpu: usize,
    /// One of the three types.
    pub kind: u64,
    /// The XID, for that type.
    pub code: u64,
    /// The GPU instance that it was traced to.
    pub instance: Option<u32>,
}

/// Whether the driver has a recovery action, and the two later types of event.
pub fn has_recovery_action(state: &State) -> bool {
    let branch = state.loaded.as_ref().and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    branch.is_some_and(|branch| branch >= 565)
}
