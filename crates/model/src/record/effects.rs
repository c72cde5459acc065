//! What a record notes about a device's power settings, its share, its metadata and its fabric partition.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use k8s_openapi::api::resource::v1::DeviceAttribute;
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

/// What the device's metadata file says beyond the rest of the record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldMetadata {
    /// The claim's name in its pod's spec, if the claim was made from a template.
    pub pod_claim_name: Option<String>,
    /// The device's published attributes, as of the last prepare.
    pub attributes: BTreeMap<String, DeviceAttribute>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// The Fabric Manager partition of the claim's whole GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldFabric {
    /// Recorded before the activation. A claim that the Go driver has prepared is active without it.
    pub partition: Option<u32>,
    /// Recorded after the activation.
    pub is_active: bool,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}
