//! What claims do with their devices, as their statuses last said.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};

/// It is stored, so that a restart writes no status anew and resets no idle time.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usages {
    /// By the claim's UID and the device's UUID.
    pub claims: BTreeMap<String, BTreeMap<String, DeviceUsage>>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceUsage {
    pub memory_mib: u64,
    pub idle_since: Option<Time>,
}
