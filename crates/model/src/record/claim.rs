//! What is kept on disk about one claim: all that unprepare needs.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::resource::v1::DeviceAllocationResult;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::device::{HeldDevice, HeldMps};
use super::kind::{DeviceKind, HeldChannel, OnDemand, Stage};
use crate::DriverName;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub uid: String,
    /// The namespace and the name are empty if the claim was recovered without its record.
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

impl Record {
    pub fn new(uid: &str, boot_id: &str, devices: Vec<HeldDevice>) -> Self {
        Self { uid: uid.into(), boot_id: boot_id.into(), devices, ..Default::default() }
    }

    pub fn salvaged(uid: &str, gpus: Vec<HeldDevice>) -> Self {
        Self { salvaged: true, ..Self::new(uid, "", gpus) }
    }

    /// How messages name it.
    pub fn title(&self) -> String {
        match self.name.as_str() {
            "" => format!("with UID {}", self.uid),
            name => format!("{}/{name} (UID {})", self.namespace, self.uid),
        }
    }

    /// Whether it is the record of this allocation.
    pub fn is_for(&self, driver: DriverName, allocation: &DeviceAllocationResult, node_name: &str) -> bool {
        let results = driver.results_in(allocation);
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
        let needs_it = |device: &HeldDevice| match &device.kind {
            DeviceKind::Gpu => device.has_sharing(),
            DeviceKind::Mig(partition) => partition.on_demand.is_some() || device.has_sharing(),
            DeviceKind::ImexChannel(_) => true,
        };
        self.owned().any(needs_it)
    }

    pub fn channels(&self) -> impl Iterator<Item = &HeldChannel> {
        self.devices.iter().filter_map(|device| device.kind.channel())
    }

    /// Its devices under MPS, by their daemons' IDs.
    pub fn daemons(&self) -> BTreeMap<&str, Vec<(&HeldDevice, &HeldMps)>> {
        let mut daemons = BTreeMap::<_, Vec<_>>::new();
        for (device, mps) in self.devices.iter().filter_map(|device| Some((device, device.mps.as_ref()?))) {
            daemons.entry(mps.daemon.as_str()).or_default().push((device, mps));
        }
        daemons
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
