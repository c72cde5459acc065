//! The record that is stored for each claim. It has everything that unprepare needs.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::resource::v1::DeviceAllocationResult;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::device::{HeldDevice, HeldMps};
use super::effects::HeldFabric;
use super::kind::{DeviceKind, HeldChannel, HeldVfio, OnDemand, Stage};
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
    /// Identifies the load of the kernel module that was set up for the claim. Empty if the claim needs no set-up.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub driver_load: String,
    pub devices: Vec<HeldDevice>,
    /// The pods that the claim was reserved for when it was last prepared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<Pod>,
    /// Whether the real record was lost, so that only the claim's GPUs are known.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub salvaged: bool,
    /// Whether the Go driver set the claim up in a way that this driver can't reproduce. The claim's CDI spec is then
    /// left unchanged, and its GPUs are unschedulable.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withheld: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fabric: Option<HeldFabric>,
    /// Fields that a later release wrote. They are kept so that they survive a rollback.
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

    /// The claim's name for use in messages.
    pub fn title(&self) -> String {
        match self.name.as_str() {
            "" => format!("with UID {}", self.uid),
            name => format!("{}/{name} (UID {})", self.namespace, self.uid),
        }
    }

    /// Whether the record has exactly this driver's devices in `allocation`.
    pub fn is_for(&self, driver: DriverName, allocation: &DeviceAllocationResult, node_name: &str) -> bool {
        let results = driver.results_in(allocation);
        let held = self.devices.iter().map(|device| (&device.request, device.pool(node_name), &device.name));
        results.map(|result| (&result.request, result.pool.as_str(), &result.device)).eq(held)
    }

    pub fn is_adopted(&self) -> bool {
        self.withheld || self.devices.iter().any(|device| !device.adopted_ids.is_empty())
    }

    /// Whether the record has everything that is needed to write the claim's CDI spec.
    pub fn is_complete(&self) -> bool {
        let is_made = |(_, on_demand): (_, &OnDemand)| matches!(on_demand.stage, Stage::Made { .. });
        !self.salvaged
            && !self.withheld
            && self.owned().filter_map(HeldDevice::on_demand).all(is_made)
            && self.vfio().all(|vfio| !vfio.nodes.is_empty())
            && self.fabric.as_ref().is_none_or(|fabric| fabric.is_active)
    }

    pub fn vfio(&self) -> impl Iterator<Item = &HeldVfio> {
        self.devices.iter().filter_map(|device| device.kind.vfio())
    }

    /// Whether the claim's containers get nothing of NVIDIA's driver.
    pub fn is_only_vfio(&self) -> bool {
        !self.devices.is_empty() && self.vfio().count() == self.devices.len()
    }

    /// Whether the claim needs set-up that is lost when the NVIDIA driver is unloaded.
    pub fn needs_set_up(&self) -> bool {
        let needs_it = |device: &HeldDevice| match &device.kind {
            DeviceKind::Gpu => device.has_sharing() || device.power.is_some(),
            DeviceKind::Mig(partition) => partition.on_demand.is_some() || device.has_sharing(),
            DeviceKind::ImexChannel(_) => true,
            DeviceKind::Vfio(_) => false,
        };
        self.owned().any(needs_it)
    }

    /// Whether the record holds what a power cut must not lose, because nothing else says how to undo a change.
    pub fn must_be_synced(&self) -> bool {
        self.has_something_to_undo() || self.devices.iter().any(|device| device.power.is_some())
    }

    pub fn channels(&self) -> impl Iterator<Item = &HeldChannel> {
        self.devices.iter().filter_map(|device| device.kind.channel())
    }

    /// The claim's devices that use MPS, grouped by daemon ID.
    pub fn daemons(&self) -> BTreeMap<&str, Vec<(&HeldDevice, &HeldMps)>> {
        let mut daemons = BTreeMap::<_, Vec<_>>::new();
        for (device, mps) in self.devices.iter().filter_map(|device| Some((device, device.mps.as_ref()?))) {
            daemons.entry(mps.daemon.as_str()).or_default().push((device, mps));
        }
        daemons
    }

    /// Updates the record for a boot. Partitions don't survive a reboot, so after one the claim owns no GPU instance,
    /// even if there is one at its placement.
    pub fn enter_boot(&mut self, boot_id: &str) {
        if self.boot_id != boot_id {
            for device in &mut self.devices {
                device.set_stage(Stage::Absent);
                if let DeviceKind::Vfio(vfio) = &mut device.kind {
                    vfio.nodes.clear();
                }
            }
            self.fabric = self.fabric.take().map(|_| HeldFabric::default());
            self.boot_id = boot_id.into();
        }
    }

    /// The indexes in `devices` of the partitions that are created for this claim.
    pub fn on_demand(&self) -> Vec<usize> {
        (0..self.devices.len())
            .filter(|at| !self.devices[*at].admin_access && self.devices[*at].on_demand().is_some())
            .collect()
    }

    /// Whether a GPU instance may exist that would never be destroyed without this record.
    pub fn has_something_to_undo(&self) -> bool {
        self.devices
            .iter()
            .filter_map(HeldDevice::on_demand)
            .any(|(_, on_demand)| on_demand.stage != Stage::Absent)
    }

    /// The UUIDs of the GPUs that the claim owns any part of, in locking order.
    pub fn owned_gpus(&self) -> BTreeSet<&str> {
        self.owned().map(|device| device.uuid.as_str()).collect()
    }

    /// The devices that the claim holds, which excludes those with admin access.
    pub fn owned(&self) -> impl Iterator<Item = &HeldDevice> + Clone {
        self.devices.iter().filter(|device| !device.admin_access)
    }
}
