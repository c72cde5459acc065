//! What a record notes about a device's power settings and its share.

use std::num::NonZeroU64;

use nvidia::Bounds;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The power limit and the locked clocks that a claim asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldPower {
    pub milliwatts: Option<u32>,
    pub graphics_mhz: Option<Bounds>,
    pub memory_mhz: Option<Bounds>,
    /// Recorded before the first change.
    pub found: Option<FoundPower>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// The GPU as the administrator had set it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FoundPower {
    /// Another load of the driver starts with its own settings.
    pub driver_load: String,
    pub milliwatts: Option<u32>,
}

/// A claim's part of a device that other claims may also use. Several shares of one device are added up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldShare {
    pub percentage: Option<u8>,
    pub memory_mib: Option<NonZeroU64>,
    /// Whether the driver must enforce `memory_mib` on each container.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_hard_limit: bool,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}
