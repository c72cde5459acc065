//! Flags for health checks.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use model::faults::{DEFAULT_XIDS, RECOVERY_ACTION_CHANGED};
use model::repair::RepairSettings;
use plugin::HealthSettings;

#[derive(Args, Clone, Debug)]
pub struct HealthOptions {
    /// The XIDs that make a device unschedulable, or none. Empty means those that NVIDIA calls fatal
    #[arg(long, env = "UNHEALTHY_XIDS", default_value = "", value_name = "LIST")]
    unhealthy_xids: Xids,
    /// XIDs to take out of that list. With 154, the driver's recovery action is ignored
    #[arg(long, env = "ADDITIONAL_XIDS_TO_IGNORE", default_value = "", value_name = "LIST")]
    additional_xids_to_ignore: Xids,
    /// The kernel's log
    #[arg(long, env = "KMSG_PATH", default_value = "/dev/kmsg", value_name = "FILE")]
    kmsg_path: PathBuf,
}

impl HealthOptions {
    pub fn into_settings(self, repair: RepairSettings) -> HealthSettings {
        let ignored = self.additional_xids_to_ignore.0.unwrap_or_default();
        let xids = &self.unhealthy_xids.0.unwrap_or(DEFAULT_XIDS.into()) - &ignored;
        let follows_recovery_action = !xids.is_empty() && !ignored.contains(&RECOVERY_ACTION_CHANGED);
        HealthSettings { xids, follows_recovery_action, kmsg_path: self.kmsg_path, repair }
    }
}

/// A list of XIDs. `None` if the flag's value is empty.
#[derive(Clone, Debug)]
struct Xids(Option<BTreeSet<u64>>);

impl FromStr for Xids {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entries = text.split(|c: char| ",;".contains(c) || c.is_whitespace());
        let entries = Vec::from_iter(entries.filter(|entry| !entry.is_empty()));
        let number = |entry: &&str| {
            entry.parse().map_err(|_| format!("{entry:?} is not an XID; give numbers, as in 48,79, or none"))
        };
        let numbers = entries.iter().filter(|entry| !entry.eq_ignore_ascii_case("none")).map(number);
        Ok(Self(Some(numbers.collect::<Result<_, _>>()?).filter(|_| !entries.is_empty())))
    }
}
