//! NVML's events.

pub use super::event::Event;
use super::state::State;

/// Stands in for `/dev/kmsg`, below the node's root. A reboot replaces it.
pub const KERNEL_LOG: &str = "dev/kmsg";

/// `nvmlEventTypeXidCriticalError`.
pub const XID: u64 = 0x8;
/// `nvmlEventTypeGpuUnavailableError`.
pub const UNAVAILABLE: u64 = 0x4000;
/// `nvmlEventTypeGpuRecoveryAction`.
pub const RECOVERY_ACTION: u64 = 0x8000;

/// Whether the driver has a recovery action, and the two later types of event.
pub fn has_recovery_action(state: &State) -> bool {
    state.driver_branch() >= Some(565)
}
