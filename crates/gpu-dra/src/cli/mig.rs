//! Flags for declared MIG layouts.

use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::layout::Layout;

#[derive(Args, Clone, Debug)]
pub struct MigOptions {
    /// One size for all GPUs, as in 1g.10gb, or a list for each, as in "0=3g.40gb,1g.10gb*4; 1=none"
    #[arg(long, env = "MIG_LAYOUT", default_value = "", value_name = "LAYOUT")]
    pub mig_layout: Layout,
    /// What to do about a GPU that differs from the layout
    #[arg(long, env = "MIG_LAYOUT_MODE", default_value = "verify", value_name = "MODE")]
    pub mig_layout_mode: LayoutMode,
    /// Seconds from withdrawing a GPU to repartitioning it, in which the scheduler's last allocations arrive
    #[arg(long, env = "MIG_SETTLE_TIME", default_value_t = 10, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    mig_settle_time: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LayoutMode {
    /// Report it
    Verify,
    /// Replace its partitions, once it is idle
    Apply,
}

impl MigOptions {
    pub fn settle(&self) -> Duration {
        Duration::from_secs(self.mig_settle_time)
    }
}
