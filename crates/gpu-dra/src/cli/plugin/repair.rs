//! Flags for repairing GPUs, and for handing them over clean.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use model::repair::{RepairMode, RepairSettings};

use crate::cli::values::{absolute, one_of};

#[derive(Args, Clone, Debug)]
pub struct RepairOptions {
    /// What to do about a GPU that needs a reset
    #[arg(long = "repair", env = "REPAIR", default_value = "observe", value_name = "MODE")]
    #[arg(value_parser = one_of([
        ("observe", "Report it, and close it so that you can reset it", RepairMode::Observe),
        ("reset", "Reset it once no claim holds it", RepairMode::Reset),
        ("evict", "Also have the controller evict its pods", RepairMode::Evict),
    ]))]
    pub mode: RepairMode,
    /// How many automatic resets a GPU gets in 24 hours
    #[arg(long, env = "MAX_RESETS", default_value = "3", value_name = "COUNT")]
    max_resets: NonZeroUsize,
    /// Seconds from one automatic reset of a GPU to the next
    #[arg(long, env = "RESET_INTERVAL", default_value_t = 60, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86400))]
    reset_interval: u64,
    /// Evict no pod if more of this node's GPUs than this fail within ten minutes
    #[arg(long, env = "MAX_FAULTY_GPUS", default_value_t = 2, value_name = "COUNT")]
    max_faulty_gpus: usize,
    /// A file that is to exist while a GPU needs a reboot, for kured
    #[arg(long, env = "REBOOT_SENTINEL", value_name = "FILE", value_parser = absolute)]
    pub reboot_sentinel: Option<PathBuf>,
    /// Give a device to its next pod even if processes or used memory are left on it
    #[arg(long, env = "SKIP_HAND_OVER_CHECK")]
    pub skip_hand_over_check: bool,
}

impl RepairOptions {
    pub fn settings(&self) -> RepairSettings {
        let Self { mode, max_resets, max_faulty_gpus, .. } = *self;
        RepairSettings {
            mode,
            max_resets,
            reset_interval: Duration::from_secs(self.reset_interval),
            max_faulty_gpus,
        }
    }
}
