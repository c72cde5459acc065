//! Turns a claim's allocation into its record, without touching the node.

use api::Entry;
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use kubelet_plugin::{Allocation, ClaimRef};
use nvidia::Inventory;

use crate::devices::{Catalogue, Kind, Use, is_vfio, vfio_uuid};
use crate::record::{
    DeviceKind, HeldChannel, HeldDevice, HeldFabric, HeldPartition, HeldVfio, OnDemand, Pod, Record, Stage,
};
use crate::{DriverName, imex};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the claim has no device of driver {0}; check its device class")]
    OtherDriver(DriverName),
    #[error(
        "{device} was allocated from pool {pool}, but this is node {node}; let the scheduler place the pod"
    )]
    OtherNode { device: String, pool: String, node: String },
    #[error(
        "this node has no device {device:?} now (it has: {known}); see the plugin's log, or recreate the pod"
    )]
    UnknownDevice { device: String, known: String },
    #[error(
        "the claim was prepared with {device} ({uuid}), which the node no longer shows; restore it, or recreate the pod"
    )]
    DeviceGone { device: String, uuid: String },
    #[error(
        "the claim was prepared with other devices than it has now; delete its pods, so that those are released"
    )]
    Reallocated,
    #[error(
        "the Go driver prepared this claim in a way that this driver can't repeat after a reboot; recreate the pod"
    )]
    Withheld,
    #[error("{0} can't be passed through: {1}")]
    NoPassthrough(String, String),
    #[error(transparent)]
    Config(#[from] api::BadEntries),
    #[error(transparent)]
    Unsuited(#[from] api::Unsuited),
    #[error(
        "requests {0:?} and {1:?} have shares of {2}, with sharing configs that differ; give them the same one, or keep them apart with a distinctAttribute constraint"
    )]
    Disagreement(String, String, String),
}

/// A new claim's devices, to which each effect (such as MPS or time slicing) adds what it plans to do.
pub struct Draft<'a> {
    pub devices: &'a mut [HeldDevice],
    /// The allocation result for each device, in the order of `devices`.
    pub results: &'a [&'a DeviceRequestAllocationResult],
    /// The config that applies to each device. A device with admin access has none, because it is never changed.
    pub configs: &'a [Option<&'a Entry>],
    pub inventory: &'a Inventory,
    pub fabric: &'a mut Option<HeldFabric>,
    /// The claim's name in its pod's spec. Whoever may edit the claim can put any text there.
    pub pod_claim_name: Option<&'a str>,
}

pub struct Planner<'a> {
    pub driver: DriverName,
    pub node_name: &'a str,
    pub boot_id: &'a str,
    pub catalogue: Catalogue<'a>,
    pub on_demand: bool,
}

impl Planner<'_> {
    /// Plans a claim's record. An `earlier` record keeps its devices, because the kubelet still has their CDI IDs.
    pub fn plan<E: From<Refusal>>(
        &self,
        claim: &ClaimRef,
        allocation: &Allocation,
        earlier: Option<Record>,
        plan_effects: impl FnOnce(&mut Draft<'_>) -> Result<(), E>,
    ) -> Result<Record, E> {
        let mut record = match earlier {
            Some(earlier) if earlier.is_for(self.driver, &allocation.devices, self.node_name) => {
                self.renew(earlier)?
            }
            Some(_) => return Err(Refusal::Reallocated.into()),
            None => self.new_record(&claim.uid, allocation, plan_effects)?,
        };
        for (device, result) in record.devices.iter_mut().zip(self.driver.results_in(&allocation.devices)) {
            device.tolerations = result.tolerations.clone().unwrap_or_default();
        }
        (record.namespace, record.name) = (claim.namespace.clone(), claim.name.clone());
        record.pods =
            allocation.pods.iter().map(|pod| Pod { name: pod.name.clone(), uid: pod.uid.clone() }).collect();
        Ok(record)
    }

    fn new_record<E: From<Refusal>>(
        &self,
        uid: &str,
        Allocation { devices: allocation, pod_claim_name, .. }: &Allocation,
        plan_effects: impl FnOnce(&mut Draft<'_>) -> Result<(), E>,
    ) -> Result<Record, E> {
        let results = Vec::from_iter(self.driver.results_in(allocation));
        if results.is_empty() {
            return Err(Refusal::OtherDriver(self.driver).into());
        }
        if let Some(result) = results
            .iter()
            .find(|result| result.pool != self.node_name && imex::channel_of(&result.device).is_none())
        {
            let (device, pool) = (result.device.clone(), result.pool.clone());
            return Err(Refusal::OtherNode { device, pool, node: self.node_name.into() }.into());
        }
        let entries = api::entries(self.driver.0, allocation.config.as_deref().unwrap_or_default())
            .map_err(Refusal::from)?;
        let devices: Vec<_> = results.iter().map(|result| self.device(result)).collect::<Result<_, _>>()?;
        let config_of = |device: &HeldDevice| {
            let winner = api::winner(&entries, &device.request, device.kind.device_type())?;
            Ok(winner.filter(|_| !device.admin_access))
        };
        let configs: Vec<_> = devices.iter().map(config_of).collect::<Result<_, Refusal>>()?;
        let (inventory, pod_claim_name) = (self.catalogue.inventory, pod_claim_name.as_deref());
        let mut record = Record::new(uid, self.boot_id, devices);
        plan_effects(&mut Draft {
            devices: &mut record.devices,
            fabric: &mut record.fabric,
            results: &results,
            configs: &configs,
            inventory,
            pod_claim_name,
        })?;
        check_agreement(&record.devices)?;
        Ok(record)
    }

    /// Updates an earlier record for the current boot. Fails if its hardware is gone.
    pub fn renew(&self, mut record: Record) -> Result<Record, Refusal> {
        if record.withheld {
            return if record.boot_id == self.boot_id { Ok(record) } else { Err(Refusal::Withheld) };
        }
        record.enter_boot(self.boot_id);
        for held in record.devices.iter_mut().filter(|held| held.kind.channel().is_none()) {
            let gone = || Refusal::DeviceGone { device: held.name.clone(), uuid: held.uuid.clone() };
            if let DeviceKind::Vfio(vfio) = &mut held.kind {
                // A card that NVML had not seen when the claim began is known only by its address.
                let bus = self.catalogue.bus;
                let by_address = || bus.at(vfio.address).filter(|_| held.uuid == vfio_uuid(vfio.address));
                let gpu = bus.gpu(&held.uuid).or_else(by_address).ok_or_else(gone)?;
                (vfio.address, held.uuid) = (gpu.pci.address, gpu.uuid.clone());
                continue;
            }
            let gpu = self.catalogue.inventory.gpu(&held.uuid).ok_or_else(gone)?;
            // An on-demand partition needs no check: it can be recreated, whatever is published now.
            if held.on_demand().is_none() {
                let allocatable = self.catalogue.allocatable(gpu, self.usage());
                let candidate =
                    allocatable.into_iter().find(|candidate| held.is(candidate)).ok_or_else(gone)?;
                // A partition that was recreated may have a new UUID.
                if let DeviceKind::Mig(partition) = &mut held.kind {
                    partition.uuid = candidate.uuid().map(String::from);
                }
            }
        }
        Ok(record)
    }

    fn usage(&self) -> Use {
        if self.on_demand { Use::OnDemand } else { Use::CurrentLayout }
    }

    fn device(&self, result: &DeviceRequestAllocationResult) -> Result<HeldDevice, Refusal> {
        let held = HeldDevice {
            request: result.request.clone(),
            name: result.device.clone(),
            admin_access: result.admin_access.unwrap_or(false),
            share_id: result.share_id.clone(),
            ..Default::default()
        };
        if let Some(number) = imex::channel_of(&result.device) {
            let channel = HeldChannel {
                pool: result.pool.clone(),
                number,
                nodes: Vec::new(),
                unknown: Default::default(),
            };
            return Ok(HeldDevice {
                uuid: result.device.clone(),
                kind: DeviceKind::ImexChannel(channel),
                ..held
            });
        }
        if is_vfio(&result.device) {
            return self.vfio_device(held);
        }
        let gpus =
            self.catalogue.inventory.gpus.iter().filter(|gpu| crate::devices::is_on(&result.device, gpu));
        let candidate = gpus
            .flat_map(|gpu| self.catalogue.allocatable(gpu, self.usage()))
            .find(|candidate| candidate.name() == result.device);
        let candidate = candidate.ok_or_else(|| {
            let known = self
                .catalogue
                .present()
                .map(|candidate| candidate.name())
                .reduce(|list, name| format!("{list}, {name}"));
            Refusal::UnknownDevice { device: result.device.clone(), known: known.unwrap_or("none".into()) }
        })?;
        let partition = candidate.shape().map(|(profile, placement)| HeldPartition {
            placement,
            uuid: candidate.uuid().map(String::from),
            shared_compute: candidate.shared_compute(),
            on_demand: matches!(candidate.kind, Kind::OnDemand(..))
                .then_some(OnDemand { profile_id: profile.id, stage: Stage::Absent }),
            unknown: Default::default(),
        });
        Ok(HeldDevice {
            uuid: candidate.gpu.uuid.clone(),
            kind: partition.map_or(DeviceKind::Gpu, DeviceKind::Mig),
            ..held
        })
    }

    fn vfio_device(&self, held: HeldDevice) -> Result<HeldDevice, Refusal> {
        let (bus, refuse) =
            (self.catalogue.bus, |cause: &str| Refusal::NoPassthrough(held.name.clone(), cause.into()));
        let gpu = match bus.gpus.iter().find(|gpu| gpu.name == held.name) {
            _ if !bus.offers_vfio => {
                return Err(refuse("the feature gate PassthroughSupport is off on this node"));
            }
            _ if held.admin_access => {
                return Err(refuse("only one user can have it open; remove adminAccess"));
            }
            gpu => gpu.ok_or_else(|| refuse("this node has no such GPU now; recreate the pod"))?,
        };
        gpu.obstacle.as_deref().map_or(Ok(()), |cause| Err(refuse(cause)))?;
        let kind = DeviceKind::Vfio(HeldVfio::new(gpu.pci.address, Default::default()));
        Ok(HeldDevice { uuid: gpu.uuid.clone(), kind, ..held })
    }
}

/// Refuses a claim whose own devices conflict. The store checks only against other claims.
fn check_agreement(devices: &[HeldDevice]) -> Result<(), Refusal> {
    let owned = devices.iter().filter(|device| !device.admin_access);
    let mut pairs = owned.clone().flat_map(|a| owned.clone().map(move |b| (a, b)));
    let is_vfio_of =
        |(a, b): &(&HeldDevice, &HeldDevice)| is_vfio(&a.name) && a.name != b.name && a.uuid == b.uuid;
    if let Some((vfio, other)) = pairs.clone().find(is_vfio_of) {
        let cause = format!("the claim also has {}, which is the same GPU; recreate the pod", other.name);
        return Err(Refusal::NoPassthrough(vfio.name.clone(), cause));
    }
    match pairs.find(|(a, b)| a.is_share_of_same(b) && a.excludes(b)) {
        Some((a, b)) => Err(Refusal::Disagreement(a.request.clone(), b.request.clone(), a.name.clone())),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_driver_plans_only_its_own_devices_of_a_claim() {
        let result =
            |driver, device| json!({"request": "a", "driver": driver, "pool": "p", "device": device});
        let results = json!({"results": [result("one", "imex-channel-1"), result("two", "imex-channel-2")]});
        let allocation =
            Allocation { devices: serde_json::from_value(results).unwrap(), ..Default::default() };
        let claim = ClaimRef::new("n", "c", "u").unwrap();
        let plan = |name| {
            let catalogue = Catalogue::default();
            let planner =
                Planner { driver: DriverName(name), node_name: "", boot_id: "", catalogue, on_demand: false };
            let record = planner.plan(&claim, &allocation, None, |_| Ok::<_, Refusal>(()));
            record.map(|record| Vec::from_iter(record.devices.into_iter().map(|device| device.name)))
        };
        assert_eq!(plan("two"), Ok(vec!["imex-channel-2".into()]));
        assert_eq!(plan("three"), Err(Refusal::OtherDriver(DriverName("three"))));
    }
}
