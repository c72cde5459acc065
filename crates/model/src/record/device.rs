//! One device that a claim holds.

use std::num::NonZeroU64;
use std::path::PathBuf;

use k8s_openapi::api::resource::v1::DeviceToleration;
use nvidia::{Placement, TimeSlice};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::effects::{HeldMetadata, HeldPower, HeldShare};
use super::kind::{DeviceKind, HeldPartition, OnDemand, Stage};
use crate::devices::{Allocatable, DeviceLocation};

/// One device of a claim, which corresponds to one allocation result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldDevice {
    /// The request's name as in the allocation, including any subrequest.
    pub request: String,
    /// The device's published name, such as `gpu-0`.
    pub name: String,
    /// The UUID of the GPU, or of a partition's parent GPU. For an IMEX channel, this repeats `name`.
    pub uuid: String,
    #[serde(flatten)]
    pub kind: DeviceKind,
    /// With admin access, the claim can use the device but does not hold it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub admin_access: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_slice: Option<TimeSlice>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mps: Option<HeldMps>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power: Option<HeldPower>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<HeldShare>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<HeldMetadata>,
    /// The request's tolerations. Containers may start despite the faults that these tolerate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<DeviceToleration>,
    /// The CDI IDs that the Go driver returned for the device. The kubelet keeps using them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopted_ids: Vec<String>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// How a device uses an MPS control daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldMps {
    /// The daemon's ID. It is derived from the daemon's devices, so claims that share a device get the same daemon.
    pub daemon: String,
    pub pipe: PathBuf,
    pub shm: PathBuf,
    pub multi_user: bool,
    /// Whether other claims may use the daemon too. If so, the limits are set as environment variables of this claim's
    /// containers, and not as the daemon's defaults.
    pub is_share: bool,
    pub thread_percentage: Option<u8>,
    pub memory_limit_mib: Option<NonZeroU64>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl HeldDevice {
    pub fn pool<'a>(&'a self, node_name: &'a str) -> &'a str {
        match &self.kind {
            DeviceKind::Gpu | DeviceKind::Mig(_) | DeviceKind::Vfio(_) => node_name,
            DeviceKind::ImexChannel(channel) => &channel.pool,
        }
    }

    /// The part of the name that follows the GPU's name, such as `-mig-1g5gb-19-0`.
    pub fn suffix(&self) -> &str {
        self.name.find("-mig-").map_or("", |at| &self.name[at..])
    }

    /// The device's name as part of an environment variable's name, such as `GPU_0`.
    pub fn variable_suffix(&self) -> String {
        self.name.to_uppercase().replace('-', "_")
    }

    pub fn on_demand(&self) -> Option<(Placement, &OnDemand)> {
        self.kind.partition().and_then(|partition| Some((partition.placement, partition.on_demand.as_ref()?)))
    }

    pub fn set_stage(&mut self, stage: Stage) {
        if let DeviceKind::Mig(HeldPartition { on_demand: Some(on_demand), .. }) = &mut self.kind {
            on_demand.stage = stage;
        }
    }

    /// Whether this device is the given whole GPU or existing partition. Both must be on the same GPU.
    pub fn is(&self, allocatable: &Allocatable<'_>) -> bool {
        let own_uuid = self.kind.partition().and_then(|partition| partition.uuid.as_deref());
        let is_adopted_as = |uuid| !self.adopted_ids.is_empty() && own_uuid == Some(uuid);
        allocatable.uuid().is_some_and(|uuid| allocatable.suffix() == self.suffix() || is_adopted_as(uuid))
    }

    pub fn location(&self) -> DeviceLocation {
        DeviceLocation {
            gpu: self.uuid.clone(),
            placement: self.kind.partition().map(|partition| partition.placement),
        }
    }

    /// The UUID by which CUDA knows the device. `None` if CUDA does not see it, as before a partition is created.
    pub fn own_uuid(&self) -> Option<&str> {
        match (&self.kind, self.on_demand()) {
            (_, Some((_, OnDemand { stage: Stage::Made { uuid, .. }, .. }))) => Some(uuid),
            (DeviceKind::Gpu, _) => Some(&self.uuid),
            (DeviceKind::Mig(partition), _) => partition.uuid.as_deref(),
            (DeviceKind::ImexChannel(_) | DeviceKind::Vfio(_), _) => None,
        }
    }

    /// The device nodes of an on-demand partition, once it has been created.
    pub fn made_nodes(&self) -> &[cdi::DeviceNode] {
        match self.on_demand() {
            Some((_, OnDemand { stage: Stage::Made { nodes, .. }, .. })) => nodes,
            _ => &[],
        }
    }

    pub fn is_share_of_same(&self, other: &Self) -> bool {
        (&self.uuid, self.suffix()) == (&other.uuid, other.suffix())
            && self.share_id.is_some()
            && other.share_id.is_some()
    }

    /// Whether two claims can't hold these two devices at once. Shares of one device conflict if their sharing configs
    /// differ, which the scheduler does not check.
    pub fn excludes(&self, other: &Self) -> bool {
        let agree = self.daemon() == other.daemon()
            && self.time_slice.zip(other.time_slice).is_none_or(|(a, b)| a == b);
        self.overlaps(other) && !(self.is_share_of_same(other) && agree)
    }

    /// Whether this share is so like `new` that whatever [excludes](Self::excludes) `new` also excludes this share.
    pub fn stands_in_for(&self, new: &Self) -> bool {
        let place = |device: &Self| device.kind.partition().map(|own| (own.placement, own.shared_compute));
        self.is_share_of_same(new)
            && (place(self), self.daemon()) == (place(new), new.daemon())
            && (new.time_slice.is_none() || new.time_slice == self.time_slice)
    }

    fn daemon(&self) -> Option<(&str, bool, bool)> {
        self.mps.as_ref().map(|mps| (mps.daemon.as_str(), mps.multi_user, mps.is_share))
    }

    /// The memory that the driver must limit each container to.
    pub fn hard_limit_mib(&self) -> Option<NonZeroU64> {
        self.share.as_ref().filter(|share| share.is_hard_limit)?.memory_mib
    }

    /// Whether the claim owns all of a GPU's NVLinks.
    pub fn owns_nvlinks(&self) -> bool {
        !self.admin_access && matches!(self.kind, DeviceKind::Gpu | DeviceKind::Vfio(_))
    }

    pub fn has_sharing(&self) -> bool {
        self.time_slice.is_some() || self.mps.is_some()
    }

    /// Whether the two devices have any hardware in common.
    fn overlaps(&self, other: &Self) -> bool {
        let are_apart = |ours: &HeldPartition, theirs: &HeldPartition| {
            let siblings = ours.shared_compute.zip(theirs.shared_compute).is_some_and(|(a, b)| a != b);
            !ours.placement.overlaps(theirs.placement) || siblings && ours.placement == theirs.placement
        };
        self.uuid == other.uuid
            && !self.kind.partition().zip(other.kind.partition()).is_some_and(|(a, b)| are_apart(a, b))
    }
}
