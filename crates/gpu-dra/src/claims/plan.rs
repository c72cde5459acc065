//! From a claim's allocation to its record. Nothing here touches the node.

use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceRequestAllocationResult};
use kubelet_plugin::ClaimRef;
use serde_json::Value;

use super::record::{HeldChannel, HeldDevice, HeldPartition, OnDemand, Record, Stage};
use crate::devices::{Catalogue, Kind, Offer, Use};
use crate::{DRIVER_NAME, imex};

const CONFIG_VERSION: &str = "resource.nvidia.com/v1beta1";
/// The API versions and kinds of the configs that are accepted, as long as they ask for nothing.
const EMPTY_CONFIGS: [(&str, &str); 3] = [
    (CONFIG_VERSION, "GpuConfig"),
    (CONFIG_VERSION, "ImexChannelConfig"),
    ("gpu.nvidia.com/v1alpha1", "ImexChannelConfig"),
];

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
        "unsupported config: {0}. This release takes only an empty GpuConfig or ImexChannelConfig of {CONFIG_VERSION}; remove the rest"
    )]
    Config(String),
}

pub struct Planner<'a> {
    pub node_name: &'a str,
    pub boot_id: &'a str,
    pub catalogue: Catalogue<'a>,
    pub on_demand: bool,
}

impl Planner<'_> {
    /// The record of a claim. If it has an `earlier` one, that stands: the kubelet still has its CDI IDs.
    pub fn plan(
        &self,
        claim: &ClaimRef,
        allocation: &DeviceAllocationResult,
        earlier: Option<Record>,
    ) -> Result<Record, Refusal> {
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
        let configs = allocation.config.iter().flatten().filter_map(|config| config.opaque.as_ref());
        configs
            .filter(|opaque| opaque.driver == DRIVER_NAME)
            .try_for_each(|opaque| check_config(&opaque.parameters.0))?;

        let Some(earlier) = earlier else {
            let devices = results.into_iter().map(|result| self.device(result)).collect::<Result<_, _>>()?;
            return Ok(Record::new(claim, self.boot_id, devices));
        };
        let allocated = results.iter().map(|result| (&result.request, result.pool.as_str(), &result.device));
        if allocated.ne(earlier
            .devices
            .iter()
            .map(|device| (&device.request, device.pool(self.node_name), &device.name)))
        {
            return Err(Refusal::Reallocated);
        }
        self.renew(earlier)
    }

    /// An earlier record, for this boot, if its hardware is still there.
    pub fn renew(&self, mut record: Record) -> Result<Record, Refusal> {
        record.enter_boot(self.boot_id);
        for held in record.devices.iter_mut().filter(|held| held.channel.is_none()) {
            let gone = || Refusal::DeviceGone { device: held.name.clone(), uuid: held.uuid.clone() };
            let gpu = self.catalogue.inventory.gpu(&held.uuid).ok_or_else(gone)?;
            // What was made for the claim can be made again, whatever is on offer to others.
            if held.on_demand().is_none() {
                let is_it = |offer: &Offer<'_>| offer.uuid().is_some() && offer.suffix() == held.suffix();
                let offer =
                    self.catalogue.offers(gpu, self.usage()).into_iter().find(is_it).ok_or_else(gone)?;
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
            .flat_map(|gpu| self.catalogue.offers(gpu, self.usage()))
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

/// Ignoring a config would run the pod without the sharing or the limits that it asked for.
fn check_config(parameters: &Value) -> Result<(), Refusal> {
    let (version, kind) = (&parameters["apiVersion"], &parameters["kind"]);
    if !EMPTY_CONFIGS.iter().any(|known| version == known.0 && kind == known.1) {
        return Err(Refusal::Config(format!("kind {kind} of {version}")));
    }
    let mut fields = parameters.as_object().into_iter().flatten();
    match fields.find(|(name, value)| !["apiVersion", "kind"].contains(&name.as_str()) && !value.is_null()) {
        Some((name, _)) => Err(Refusal::Config(format!("the field {name:?}"))),
        None => Ok(()),
    }
}
