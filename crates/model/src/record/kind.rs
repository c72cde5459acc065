//! The kinds of device that a claim can hold. The compiler lists the places that a new variant needs.

use nvidia::Placement;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredKind", into = "StoredKind")]
pub enum DeviceKind {
    /// A whole GPU.
    #[default]
    Gpu,
    Mig(HeldPartition),
    ImexChannel(HeldChannel),
}

impl DeviceKind {
    /// The type that a claim's configs go by.
    pub fn device_type(&self) -> api::DeviceType {
        match self {
            Self::Gpu => api::DeviceType::Gpu,
            Self::Mig(_) => api::DeviceType::Mig,
            Self::ImexChannel(_) => api::DeviceType::ImexChannel,
        }
    }

    /// Its `device_type` in the metrics.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Mig(_) => "mig",
            Self::ImexChannel(_) => "channel",
        }
    }

    /// Whether it is a GPU or a part of one, and so has health and an entry in the base spec.
    pub fn is_on_a_gpu(&self) -> bool {
        match self {
            Self::Gpu | Self::Mig(_) => true,
            Self::ImexChannel(_) => false,
        }
    }

    pub fn partition(&self) -> Option<&HeldPartition> {
        if let Self::Mig(partition) = self { Some(partition) } else { None }
    }

    pub fn channel(&self) -> Option<&HeldChannel> {
        if let Self::ImexChannel(channel) = self { Some(channel) } else { None }
    }
}

/// On disk, each kind but a whole GPU is an optional field of the device.
#[derive(Default, Serialize, Deserialize)]
struct StoredKind {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    channel: Option<HeldChannel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    partition: Option<HeldPartition>,
}

impl From<StoredKind> for DeviceKind {
    fn from(StoredKind { channel, partition }: StoredKind) -> Self {
        channel.map(Self::ImexChannel).or(partition.map(Self::Mig)).unwrap_or(Self::Gpu)
    }
}

impl From<DeviceKind> for StoredKind {
    fn from(kind: DeviceKind) -> Self {
        match kind {
            DeviceKind::Gpu => Self::default(),
            DeviceKind::Mig(partition) => Self { partition: Some(partition), ..Self::default() },
            DeviceKind::ImexChannel(channel) => Self { channel: Some(channel), ..Self::default() },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldPartition {
    pub placement: Placement,
    /// Of one that existed already.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// Its compute instance, if others share its GPU instance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_compute: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<OnDemand>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// An IMEX channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldChannel {
    /// Its clique's pool. All other devices are of the node's.
    pub pool: String,
    pub number: u32,
    /// As of the last prepare.
    pub nodes: Vec<cdi::DeviceNode>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// A partition that is made for the claim, and destroyed after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OnDemand {
    pub profile_id: u32,
    pub stage: Stage,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Stage {
    /// Nothing at the placement is ours.
    Absent,
    /// The placement was free, so an empty instance of the profile that is there now is ours.
    Creating,
    /// The instance is ours, and may have its compute instance.
    Filling,
    Made {
        instance_id: u32,
        uuid: String,
        nodes: Vec<cdi::DeviceNode>,
    },
}

impl Stage {
    pub fn progress(&self) -> u8 {
        match self {
            Self::Absent => 0,
            Self::Creating => 1,
            Self::Filling => 2,
            Self::Made { .. } => 3,
        }
    }
}
