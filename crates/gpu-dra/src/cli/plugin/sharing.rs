//! Flags for GPU fractions.

use std::num::NonZeroU16;
use std::str::FromStr;

use clap::{Args, ValueEnum};

#[derive(Args, Clone, Debug)]
pub struct SharingOptions {
    /// Let several claims have a device: by memory, by a number of shares, unlimited, or disabled
    #[arg(long, env = "CONSUMABLE_SHARES", default_value = "disabled", value_name = "HOW")]
    pub(super) consumable_shares: Shares,
    /// Run each claim that has part of a device under MPS, with limits from its share
    #[arg(long, env = "MPS_FOR_SHARES", default_value = "off", value_name = "MODE")]
    pub mps_for_shares: MpsForShares,
    /// Let claims of different namespaces have one MPS daemon, and so one /dev/shm
    #[arg(long, env = "MPS_SHARE_ACROSS_NAMESPACES")]
    pub mps_share_across_namespaces: bool,
}

/// What the scheduler counts of a device that several claims may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shares {
    Disabled,
    /// A request that names no amount takes all of it.
    Memory,
    /// Only the memory that a request names.
    Unlimited,
    /// That too, and this many shares, of which a request takes one unless it names more.
    Count(NonZeroU16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MpsForShares {
    /// Only a claim that asks for MPS gets it
    Off,
    /// Clients with another user ID wait until those before them have ended
    SingleUser,
    /// Clients of all users run at once
    MultiUser,
}

impl FromStr for Shares {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" | "disabled" => Ok(Self::Disabled),
            "memory" => Ok(Self::Memory),
            "unlimited" => Ok(Self::Unlimited),
            count => count
                .parse()
                .map(Self::Count)
                .or(Err("expected memory, unlimited, disabled or a number from 1 to 65535")),
        }
    }
}
