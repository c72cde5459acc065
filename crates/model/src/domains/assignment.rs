//! Which domain has an IMEX channel. The ConfigMap is named after the channel, so creating it is the lock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::config_map::Shared;
use super::names::DOMAIN_KEY;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    pub channel: u32,
    /// `None` once nothing can hold the channel any more.
    pub owner: Option<Owner>,
    /// When the channel got its owner or lost it, in seconds since 1970.
    pub since: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// Whether pods of the domain still use the Go driver's daemons or channel, which new pods could not reach.
    pub has_go_pods: bool,
    pub is_deleted: bool,
    /// Since when the deleted domain has had no claim.
    pub unclaimed_since: Option<i64>,
}

impl Assignment {
    pub fn name_for(channel: u32) -> String {
        format!("imex-channel-{channel}")
    }

    pub fn is_of(&self, domain: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.uid == domain)
    }
}

impl Shared for Assignment {
    const KIND: &str = "channel";

    fn object_name(&self) -> String {
        Self::name_for(self.channel)
    }

    fn more_labels(&self) -> BTreeMap<String, String> {
        self.owner.iter().map(|owner| (DOMAIN_KEY.into(), owner.uid.clone())).collect()
    }
}
