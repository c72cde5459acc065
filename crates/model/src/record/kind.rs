//! The kinds of device that a claim can hold. Matches are exhaustive, so the compiler finds what a new kind must
//! handle.

use nvidia::{PciAddress, Placement};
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
    /// A whole GPU that is passed through.
    Vfio(HeldVfio),
}

impl DeviceKind {
    /// Every value of [`Self::label`].
    pub const LABELS: [&str; 4] = ["gpu", "mig", "channel", "vfio"];

    /// The device type that decides which of a claim's configs apply.
    pub fn device_type(&self) -> api::DeviceType {
        match self {
            Self::Gpu => api::DeviceType::Gpu,
            Self::Mig(_) => api::DeviceType::Mig,
            Self::ImexChannel(_) => api::DeviceType::ImexChannel,
            Self::Vfio(_) => api::DeviceType::Vfio,
        }
    }

    /// The value of the `device_type` label in metrics.
    pub fn label(&self) -> &'static str {
        let [gpu, mig, channel, vfio] = Self::LABELS;
        match self {
            Self::Gpu => gpu,
            Self::Mig(_) => mig,
            Self::ImexChannel(_) => channel,
            Self::Vfio(_) => vfio,
        }
    }

    /// Whether the device is a GPU or a partition on NVIDIA's driver. Only those have an entry in the base CDI spec.
    pub fn is_for_cuda(&self) -> bool {
        match self {
            Self::Gpu | Self::Mig(_) => true,
            Self::ImexChannel(_) | Self::Vfio(_) => false,
        }
    }

    pub fn partition(&self) -> Option<&HeldPartition> {
        if let Self::Mig(partition) = self { Some(partition) } else { None }
    }

    pub fn channel(&self) -> Option<&HeldChannel> {
        if let Self::ImexChannel(channel) = self { Some(channel) } else { None }
    }

    pub fn vfio(&self) -> Option<&HeldVfio> {
        if let Self::Vfio(vfio) = self { Some(vfio) } else { None }
    }
}

/// The stored form of [`DeviceKind`]: an optional field for each kind. A whole GPU has none of them.
#[derive(Default, Serialize, Deserialize)]
struct StoredKind {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    channel: Option<HeldChannel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    partition: Option<HeldPartition>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    vfio: Option<HeldVfio>,
}

impl From<StoredKind> for DeviceKind {
    fn from(StoredKind { channel, partition, vfio }: StoredKind) -> Self {
        channel
            .map(Self::ImexChannel)
            .or(partition.map(Self::Mig))
            .or(vfio.map(Self::Vfio))
            .unwrap_or(Self::Gpu)
    }
}

impl From<DeviceKind> for StoredKind {
    fn from(kind: DeviceKind) -> Self {
        match kind {
            DeviceKind::Gpu => Self::default(),
            DeviceKind::Mig(partition) => Self { partition: Some(partition), ..Self::default() },
            DeviceKind::ImexChannel(channel) => Self { channel: Some(channel), ..Self::default() },
            DeviceKind::Vfio(vfio) => Self { vfio: Some(vfio), ..Self::default() },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldPartition {
    pub placement: Placement,
    /// The partition's UUID, if it existed before the claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// The compute instance's ID, if it uses only part of its GPU instance.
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
    /// The pool of the channel's clique. All other devices are in the node's own pool.
    pub pool: String,
    pub number: u32,
    /// The channel's device nodes, as of the last prepare.
    pub nodes: Vec<cdi::DeviceNode>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// A GPU on VFIO. How to give it back is stored with the GPU, as a [`Binding`](crate::vfio::Binding).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldVfio {
    pub address: PciAddress,
    pub prefers_iommufd: bool,
    pub has_api_device: bool,
    /// The container's device nodes. Empty until the GPU has been bound in this boot.
    pub nodes: Vec<cdi::DeviceNode>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl HeldVfio {
    pub fn new(
        address: PciAddress,
        api::VfioConfig { prefers_iommufd, has_api_device }: api::VfioConfig,
    ) -> Self {
        Self { address, prefers_iommufd, has_api_device, nodes: Vec::new(), unknown: Map::new() }
    }
}

/// A partition that is created for the claim, and destroyed when the claim is released.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OnDemand {
    pub profile_id: u32,
    pub stage: Stage,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Stage {
    /// The claim owns nothing at the placement.
    Absent,
    /// Creation has begun on a free placement, so an empty GPU instance of the profile there belongs to the claim.
    Creating,
    /// The GPU instance belongs to the claim. Its compute instance may not exist yet.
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
