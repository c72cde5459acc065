//! What is kept on disk about one claim: all that unprepare needs.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceToleration};
use nvidia::{Placement, TimeSlice};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{HeldMps, seal};
use crate::DRIVER_NAME;
use crate::devices::{Allocatable, DeviceLocation};

/// Raised only for a change that an earlier release would mishandle. Added fields need no new version.
///
/// A record is written with the lowest that will do: 2 only if it has settings or a daemon to undo.
const VERSION: u32 = 2;

/// A claim has at most 32 devices, which take about 10 KiB.
pub const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    version: u32,
    pub uid: String,
    /// This and the name are empty where they are not known.
    pub namespace: String,
    pub name: String,
    /// The boot in which the claim was last prepared.
    pub boot_id: String,
    /// The load of the driver that was set up for it, if it needs any set-up.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub driver_load: String,
    pub devices: Vec<HeldDevice>,
    /// Those that it was reserved for when it was last prepared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<Pod>,
    /// The real record was lost, and only its GPUs are known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub salvaged: bool,
    /// The Go driver set it up in a way that this one can't. Its spec stays as it is, and its GPUs unschedulable.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withheld: bool,
    /// A later release's fields, which survive a rollback.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub name: String,
    pub uid: String,
}

/// One allocation result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldDevice {
    /// As allocated, with any subrequest.
    pub request: String,
    /// As published, such as `gpu-0`.
    pub name: String,
    /// The GPU that the name stood for. For an IMEX channel, the name again.
    pub uuid: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<HeldChannel>,
    /// The part of it, unless the claim has it whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<HeldPartition>,
    /// Admin access sees a device without holding it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub admin_access: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_slice: Option<TimeSlice>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mps: Option<HeldMps>,
    /// The faults in spite of which its containers may start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<DeviceToleration>,
    /// The IDs that the Go driver gave the kubelet, which keeps them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopted_ids: Vec<String>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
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

impl HeldDevice {
    pub fn pool<'a>(&'a self, node_name: &'a str) -> &'a str {
        self.channel.as_ref().map_or(node_name, |channel| &channel.pool)
    }

    /// Its name after its GPU's, such as `-mig-1g5gb-19-0`.
    pub fn suffix(&self) -> &str {
        self.name.find("-mig-").map_or("", |at| &self.name[at..])
    }

    pub fn on_demand(&self) -> Option<(Placement, &OnDemand)> {
        self.partition
            .as_ref()
            .and_then(|partition| Some((partition.placement, partition.on_demand.as_ref()?)))
    }

    pub fn set_stage(&mut self, stage: Stage) {
        if let Some(on_demand) = self.partition.as_mut().and_then(|partition| partition.on_demand.as_mut()) {
            on_demand.stage = stage;
        }
    }

    /// Whether it is this whole GPU or existing partition, given that they are on the same GPU.
    pub fn is(&self, offer: &Allocatable<'_>) -> bool {
        let own_uuid = self.partition.as_ref().and_then(|partition| partition.uuid.as_deref());
        let is_adopted_as = |uuid| !self.adopted_ids.is_empty() && own_uuid == Some(uuid);
        offer.uuid().is_some_and(|uuid| offer.suffix() == self.suffix() || is_adopted_as(uuid))
    }

    pub fn location(&self) -> DeviceLocation {
        DeviceLocation {
            gpu: self.uuid.clone(),
            placement: self.partition.as_ref().map(|partition| partition.placement),
        }
    }

    /// What CUDA calls it. A channel has no such name, nor has a partition that is yet to be made.
    pub fn own_uuid(&self) -> Option<&str> {
        match (&self.partition, self.on_demand()) {
            (_, Some((_, OnDemand { stage: Stage::Made { uuid, .. }, .. }))) => Some(uuid),
            (Some(partition), _) => partition.uuid.as_deref(),
            (None, _) => self.channel.is_none().then_some(&self.uuid),
        }
    }

    /// The nodes of a partition that was made for it.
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

    /// Whether two claims can't have these two. The scheduler counts shares, but knows nothing of their configs.
    pub fn excludes(&self, other: &Self) -> bool {
        let daemon =
            |device: &Self| device.mps.as_ref().map(|mps| (mps.daemon.clone(), mps.multi_user, mps.is_share));
        let agree = daemon(self) == daemon(other)
            && self.time_slice.zip(other.time_slice).is_none_or(|(a, b)| a == b);
        self.overlaps(other) && !(self.is_share_of_same(other) && agree)
    }

    pub fn has_sharing(&self) -> bool {
        self.time_slice.is_some() || self.mps.is_some()
    }

    /// Whether the two are, in any part, the same hardware.
    fn overlaps(&self, other: &Self) -> bool {
        let are_apart = |ours: &HeldPartition, theirs: &HeldPartition| {
            let siblings = ours.shared_compute.zip(theirs.shared_compute).is_some_and(|(a, b)| a != b);
            !ours.placement.overlaps(theirs.placement) || siblings && ours.placement == theirs.placement
        };
        self.uuid == other.uuid
            && !self.partition.as_ref().zip(other.partition.as_ref()).is_some_and(|(a, b)| are_apart(a, b))
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("it has format {0}, and this release reads up to {VERSION}; run the later release that wrote it")]
    Newer(u32),
}

impl Record {
    pub fn new(uid: &str, boot_id: &str, devices: Vec<HeldDevice>) -> Self {
        let version = if devices.iter().any(HeldDevice::has_sharing) { 2 } else { 1 };
        Self { version, uid: uid.into(), boot_id: boot_id.into(), devices, ..Default::default() }
    }

    pub fn salvaged(uid: &str, gpus: Vec<HeldDevice>) -> Self {
        Self { salvaged: true, ..Self::new(uid, "", gpus) }
    }

    pub fn to_bytes(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(self).map(|object| seal::seal(&object))
    }

    pub fn parse(bytes: &[u8], uid: &str) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
        if seal::is_broken(bytes) {
            return Err(Unreadable::Damaged("its checksum is wrong".into()));
        }
        let Versioned { version } = serde_json::from_slice(bytes).map_err(damaged)?;
        if version > VERSION {
            return Err(Unreadable::Newer(version));
        }
        let mut record: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        record.unknown.remove(seal::FIELD);
        // A UUID names a directory.
        let is_uuid =
            |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        if record.uid != uid
            || record.devices.is_empty() && !record.salvaged
            || !record.devices.iter().all(|device| is_uuid(&device.uuid))
        {
            return Err(Unreadable::Damaged("its UID or its devices make no sense".into()));
        }
        Ok(record)
    }

    /// How messages name it.
    pub fn title(&self) -> String {
        match self.name.as_str() {
            "" => format!("with UID {}", self.uid),
            name => format!("{}/{name} (UID {})", self.namespace, self.uid),
        }
    }

    /// Whether it is the record of this allocation.
    pub fn is_for(&self, allocation: &DeviceAllocationResult, node_name: &str) -> bool {
        let results = allocation.results.iter().flatten().filter(|result| result.driver == DRIVER_NAME);
        let held = self.devices.iter().map(|device| (&device.request, device.pool(node_name), &device.name));
        results.map(|result| (&result.request, result.pool.as_str(), &result.device)).eq(held)
    }

    pub fn is_adopted(&self) -> bool {
        self.withheld || self.devices.iter().any(|device| !device.adopted_ids.is_empty())
    }

    /// Whether a spec can be written from it.
    pub fn is_complete(&self) -> bool {
        let is_made = |(_, on_demand): (_, &OnDemand)| matches!(on_demand.stage, Stage::Made { .. });
        !self.salvaged && !self.withheld && self.owned().filter_map(HeldDevice::on_demand).all(is_made)
    }

    /// Whether it needs anything that the driver forgets when it is unloaded.
    pub fn needs_set_up(&self) -> bool {
        let needs_it = |device: &HeldDevice| {
            device.on_demand().is_some() || device.has_sharing() || device.channel.is_some()
        };
        self.owned().any(needs_it)
    }

    pub fn channels(&self) -> impl Iterator<Item = &HeldChannel> {
        self.devices.iter().filter_map(|device| device.channel.as_ref())
    }

    /// Moves the record into a boot. No partition outlives one, so what is at its placements then is not ours.
    pub fn enter_boot(&mut self, boot_id: &str) {
        if self.boot_id != boot_id {
            self.devices.iter_mut().for_each(|device| device.set_stage(Stage::Absent));
            self.boot_id = boot_id.into();
        }
    }

    /// The positions of the devices that are made for it.
    pub fn on_demand(&self) -> Vec<usize> {
        (0..self.devices.len())
            .filter(|at| !self.devices[*at].admin_access && self.devices[*at].on_demand().is_some())
            .collect()
    }

    /// Whether an instance may exist that only this record knows to destroy.
    pub fn has_something_to_undo(&self) -> bool {
        self.devices
            .iter()
            .filter_map(HeldDevice::on_demand)
            .any(|(_, on_demand)| on_demand.stage != Stage::Absent)
    }

    /// The UUIDs of the GPUs that it owns any part of, in the order in which they are locked.
    pub fn owned_gpus(&self) -> BTreeSet<&str> {
        self.owned().map(|device| device.uuid.as_str()).collect()
    }

    /// The devices that no other claim may have.
    pub fn owned(&self) -> impl Iterator<Item = &HeldDevice> + Clone {
        self.devices.iter().filter(|device| !device.admin_access)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FORMAT_1: &str = r#"{"version":1,"uid":"u1","namespace":"n","name":"c","bootId":"b","devices":[
        {"request":"a/b","name":"gpu-0","uuid":"GPU-0","adminAccess":true,"shareId":"s","later":[1]},
        {"request":"c","name":"gpu-1-mig-1g5gb-19-6","uuid":"GPU-1","partition":{"placement":{"start":6,"size":1},"later":2,
         "onDemand":{"profileId":19,"stage":{"made":{"instanceId":13,"uuid":"MIG-1","nodes":[{"path":"/dev/a"}]}}}}}],
        "later":{}}"#;

    #[test]
    fn format_1_opens_whole_and_keeps_unknown_fields() {
        let record = Record::parse(FORMAT_1.as_bytes(), "u1").unwrap();
        assert!(record.devices[0].admin_access);
        assert_eq!(serde_json::to_value(record).unwrap(), serde_json::from_str::<Value>(FORMAT_1).unwrap());
    }

    #[test]
    fn a_newer_format_is_told_from_damage() {
        assert_eq!(Record::parse(br#"{"version":3,"devices":"new"}"#, "u1"), Err(Unreadable::Newer(3)));
        assert!(matches!(Record::parse(b"", "u1"), Err(Unreadable::Damaged(_))));
        assert!(matches!(Record::parse(FORMAT_1.as_bytes(), "u2"), Err(Unreadable::Damaged(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_changed_byte_never_passes_for_other_devices(at in any::<prop::sample::Index>(), flip in 1..=255u8) {
            let record = Record::parse(FORMAT_1.as_bytes(), "u1").unwrap();
            let mut bytes = record.to_bytes().unwrap();
            prop_assert_eq!(&Record::parse(&bytes, "u1").unwrap(), &record);
            let at = at.index(bytes.len());
            bytes[at] ^= flip;
            match Record::parse(&bytes, "u1") {
                Ok(read) => prop_assert_eq!(read.devices, record.devices),
                Err(error) => prop_assert!(matches!(error, Unreadable::Damaged(_))),
            }
        }

        #[test]
        fn no_damage_turns_a_uuid_into_a_path(at in any::<prop::sample::Index>(), damage in "[./\"a]{1,3}") {
            let mut text = FORMAT_1.to_owned();
            text.insert_str(at.index(text.len()), &damage);
            if let Ok(record) = Record::parse(text.as_bytes(), "u1") {
                prop_assert!(!record.devices[0].uuid.contains(['/', '.']));
            }
        }
    }
}
