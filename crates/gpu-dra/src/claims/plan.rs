//! From a claim's allocation to its record. Nothing here touches the node.

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use kubelet_plugin::{Allocation, ClaimRef};

use super::record::{HeldChannel, HeldDevice, HeldPartition, OnDemand, Pod, Record, Stage};
use super::sharing::{SharingPolicy, SharingRefusal};
use crate::devices::{Catalogue, Kind, Use};
use crate::{DRIVER_NAME, imex};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the claim has no device of driver {DRIVER_NAME}; check its device class")]
    OtherDriver,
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
    #[error(transparent)]
    Config(#[from] api::BadEntries),
    #[error(transparent)]
    Sharing(#[from] SharingRefusal),
}

pub struct Planner<'a> {
    pub node_name: &'a str,
    pub boot_id: &'a str,
    pub catalogue: Catalogue<'a>,
    pub sharing: &'a SharingPolicy,
    pub on_demand: bool,
}

impl Planner<'_> {
    /// The record of a claim. If it has an `earlier` one, that stands: the kubelet still has its CDI IDs.
    pub fn plan(
        &self,
        claim: &ClaimRef,
        allocation: &Allocation,
        earlier: Option<Record>,
    ) -> Result<Record, Refusal> {
        let mut record = match earlier {
            Some(earlier) if earlier.is_for(&allocation.devices, self.node_name) => self.renew(earlier)?,
            Some(_) => return Err(Refusal::Reallocated),
            None => Record::new(&claim.uid, self.boot_id, self.devices(allocation)?),
        };
        let results =
            allocation.devices.results.iter().flatten().filter(|result| result.driver == DRIVER_NAME);
        for (device, result) in record.devices.iter_mut().zip(results) {
            device.tolerations = result.tolerations.clone().unwrap_or_default();
        }
        (record.namespace, record.name) = (claim.namespace.clone(), claim.name.clone());
        record.pods =
            allocation.pods.iter().map(|pod| Pod { name: pod.name.clone(), uid: pod.uid.clone() }).collect();
        Ok(record)
    }

    fn devices(
        &self,
        Allocation { devices: allocation, .. }: &Allocation,
    ) -> Result<Vec<HeldDevice>, Refusal> {
        let results: Vec<_> =
            allocation.results.iter().flatten().filter(|result| result.driver == DRIVER_NAME).collect();
        if results.is_empty() {
            return Err(Refusal::OtherDriver);
        }
        if let Some(result) = results
            .iter()
            .find(|result| result.pool != self.node_name && imex::channel_of(&result.device).is_none())
        {
            let (device, pool) = (result.device.clone(), result.pool.clone());
            return Err(Refusal::OtherNode { device, pool, node: self.node_name.into() });
        }
        let configs = api::entries(DRIVER_NAME, allocation.config.as_deref().unwrap_or_default())?;
        let mut devices: Vec<_> =
            results.iter().map(|result| self.device(result)).collect::<Result<_, _>>()?;
        self.sharing.plan(&mut devices, &results, &configs, self.catalogue.inventory)?;
        Ok(devices)
    }

    /// An earlier record, for this boot, if its hardware is still there.
    pub fn renew(&self, mut record: Record) -> Result<Record, Refusal> {
        if record.withheld {
            return if record.boot_id == self.boot_id { Ok(record) } else { Err(Refusal::Withheld) };
        }
        record.enter_boot(self.boot_id);
        for held in record.devices.iter_mut().filter(|held| held.channel.is_none()) {
            let gone = || Refusal::DeviceGone { device: held.name.clone(), uuid: held.uuid.clone() };
            let gpu = self.catalogue.inventory.gpu(&held.uuid).ok_or_else(gone)?;
            // What was made for the claim can be made again, whatever is published to others.
            if held.on_demand().is_none() {
                let allocatable = self.catalogue.allocatable(gpu, self.usage());
                let offer = allocatable.into_iter().find(|offer| held.is(offer)).ok_or_else(gone)?;
                // A partition that was made again may have another UUID.
                held.partition
                    .iter_mut()
                    .for_each(|partition| partition.uuid = offer.uuid().map(String::from));
            }
        }
        Ok(record)
    }

    fn usage(&self) -> Use {
        if self.on_demand { Use::OnDemand } else { Use::AsItIs }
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
            return Ok(HeldDevice { uuid: result.device.clone(), channel: Some(channel), ..held });
        }
        let gpus =
            self.catalogue.inventory.gpus.iter().filter(|gpu| crate::devices::is_on(&result.device, gpu));
        let offer = gpus
            .flat_map(|gpu| self.catalogue.allocatable(gpu, self.usage()))
            .find(|offer| offer.name() == result.device);
        let offer = offer.ok_or_else(|| {
            let known = self
                .catalogue
                .present()
                .map(|offer| offer.name())
                .reduce(|list, name| format!("{list}, {name}"));
            Refusal::UnknownDevice { device: result.device.clone(), known: known.unwrap_or("none".into()) }
        })?;
        let partition = offer.shape().map(|(profile, placement)| HeldPartition {
            placement,
            uuid: offer.uuid().map(String::from),
            shared_compute: offer.shared_compute(),
            on_demand: matches!(offer.kind, Kind::OnDemand(..))
                .then_some(OnDemand { profile_id: profile.id, stage: Stage::Absent }),
            unknown: Default::default(),
        });
        Ok(HeldDevice { uuid: offer.gpu.uuid.clone(), partition, ..held })
    }
}
