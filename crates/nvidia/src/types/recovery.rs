//! The recovery action that the driver requests for a GPU.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The value of `NVML_FI_DEV_GET_GPU_RECOVERY_ACTION`, which drivers report from version 565 on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryAction(pub(crate) u32);

impl RecoveryAction {
    /// Nothing must be done.
    pub const NONE: Self = Self(0);
    /// The driver supports the field, but reading it failed.
    pub const UNKNOWN: Self = Self(u32::MAX);
    /// The GPU must be reset.
    pub const RESET: Self = Self(1);
    const RECOVER_IMEX_DOMAIN: Self = Self(5);

    /// Whether `nvidia-smi -r` is the remedy, at once or after the GPU's jobs.
    pub fn is_a_reset(self) -> bool {
        matches!(self.0, 1 | 4)
    }

    /// Whether the node must reboot. That also serves for a reset of the PCIe bus.
    pub fn is_a_reboot(self) -> bool {
        matches!(self.0, 2 | 6 | 7)
    }

    /// Whether the GPU is unfit for new work until the action is taken.
    pub fn is_a_fault(self) -> bool {
        ![Self::NONE, Self::UNKNOWN, Self::RECOVER_IMEX_DOMAIN].contains(&self)
    }
}

impl fmt::Display for RecoveryAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = match self.0 {
            0 => "nothing",
            1 => "a reset of the GPU",
            2 | 7 => "a reboot",
            3 => "the end of its peer-to-peer jobs",
            4 => "a reset of the GPU after its jobs",
            5 => "a recovery of the IMEX domain",
            6 => "a reset of its PCIe bus",
            u32::MAX => return f.write_str("the driver does not tell whether it needs a recovery"),
            unknown => return write!(f, "the driver asks for recovery action {unknown}"),
        };
        write!(f, "the driver asks for {action}")
    }
}
