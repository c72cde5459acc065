//! Flags for MIG.

use std::time::Duration;

use clap::{ArgAction, Args};
use model::layout::{Layout, profile_name};
use plugin::MigLayout;

use crate::cli::values::one_of;

#[derive(Args, Clone, Debug)]
pub struct MigOptions {
    /// One size for all GPUs, as in 1g.10gb, or a list for each, as in "0=3g.40gb,1g.10gb*4; 1=none"
    #[arg(long, env = "MIG_LAYOUT", default_value = "", value_name = "LAYOUT")]
    mig_layout: Layout,
    /// What to do about a GPU that differs from the layout
    #[arg(long, env = "MIG_LAYOUT_MODE", default_value = "verify", value_name = "MODE")]
    #[arg(action = ArgAction::Set, value_parser = one_of([("verify", "Report it", false), ("apply", "Replace its partitions, once it is idle", true)]))]
    mig_layout_mode: bool,
    /// Seconds from withdrawing a GPU to repartitioning it, in which the scheduler's last allocations arrive
    #[arg(long, env = "MIG_SETTLE_TIME", default_value_t = 10, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    mig_settle_time: u64,
    /// The only profiles to offer on demand, as in 1g.10gb,3g.40gb [default: all]
    #[arg(long, env = "MIG_PROFILES", default_value = "", hide_default_value = true, value_name = "LIST", value_parser = profiles)]
    mig_profiles: Profiles,
}

#[derive(Clone, Debug)]
struct Profiles(Vec<String>);

/// Also takes `1g.10gb.me`, which is how classes and resources spell `1g.10gb+me`.
fn profiles(text: &str) -> Result<Profiles, String> {
    let names = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|name| !name.is_empty());
    names
        .map(|name| profile_name(name).map(|name| name.replace("gb.", "gb+")))
        .collect::<Result<_, _>>()
        .map(Profiles)
}

impl From<MigOptions> for MigLayout {
    fn from(flags: MigOptions) -> Self {
        Self {
            default: flags.mig_layout,
            on_demand_profiles: flags.mig_profiles.0,
            applies: flags.mig_layout_mode,
            settle_time: Duration::from_secs(flags.mig_settle_time),
        }
    }
}
