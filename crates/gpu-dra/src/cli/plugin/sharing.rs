//! Flags for GPU fractions.

use clap::Args;
use model::devices::{MpsForShares, Shares};

use crate::cli::values::one_of;

#[derive(Args, Clone, Debug)]
pub struct SharingOptions {
    /// Let several claims have a device: by memory, by a number of shares, unlimited, or disabled
    #[arg(long, env = "CONSUMABLE_SHARES", default_value = "disabled", value_name = "HOW")]
    pub consumable_shares: Shares,
    /// Run each claim that has part of a device under MPS, with limits from its share
    #[arg(long, env = "MPS_FOR_SHARES", default_value = "off", value_name = "MODE")]
    #[arg(value_parser = one_of([
        ("off", "Only a claim that asks for MPS gets it", MpsForShares::Off),
        ("single-user", "Clients with another user ID wait until those before them have ended", MpsForShares::SingleUser),
        ("multi-user", "Clients of all users run at once", MpsForShares::MultiUser),
    ]))]
    pub mps_for_shares: MpsForShares,
    /// Let claims of different namespaces have one MPS daemon, and so one /dev/shm
    #[arg(long, env = "MPS_SHARE_ACROSS_NAMESPACES")]
    pub mps_share_across_namespaces: bool,
    /// Have the NVIDIA driver enforce each share's memory. It needs driver 615 and cgroup v2
    #[arg(long, env = "HARD_MEMORY_LIMITS")]
    pub hard_memory_limits: bool,
}
