//! Flags for health checks.

use std::collections::BTreeSet;
use std::str::FromStr;

use clap::Args;

#[derive(Args, Clone, Debug)]
pub struct HealthOptions {
    /// The XIDs that take a device off offer. Any other only raises an Event
    #[arg(long, env = "UNHEALTHY_XIDS", default_value = "48,64,74,79,95,119,120,140", value_name = "LIST")]
    unhealthy_xids: Xids,
    /// XIDs to take out of that list
    #[arg(long, env = "ADDITIONAL_XIDS_TO_IGNORE", default_value = "", value_name = "LIST")]
    additional_xids_to_ignore: Xids,
}

impl HealthOptions {
    pub fn xids(&self) -> BTreeSet<u64> {
        &self.unhealthy_xids.0 - &self.additional_xids_to_ignore.0
    }
}

#[derive(Clone, Debug)]
struct Xids(BTreeSet<u64>);

impl FromStr for Xids {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entries = text.split(',').map(str::trim).filter(|entry| !["", "none"].contains(entry));
        let number = |entry: &str| {
            entry.parse().map_err(|_| format!("{entry:?} is not an XID; give numbers, as in 48,79, or none"))
        };
        entries.map(number).collect::<Result<_, _>>().map(Self)
    }
}
