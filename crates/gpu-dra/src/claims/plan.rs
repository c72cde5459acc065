//! From a claim's allocation to its record. Nothing here touches the node.

use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceRequestAllocationResult};
use kubelet_plugin::ClaimRef;
use nvidia::Inventory;
use serde_json::Value;

use super::record::{HeldDevice, Record};
use crate::{DRIVER_NAME, devices};

const CONFIG_VERSION: &str = "resource.nvidia.com/v1beta1";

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
        "the claim was prepared with {device} ({uuid}), which the node no longer shows; recreate the pod"
    )]
    DeviceGone { device: String, uuid: String },
    #[error(
        "the claim was prepared with other devices than it has now; delete its pods, so that those are released"
    )]
    Reallocated,
    #[error(
        "unsupported config: {0}. This release takes only an empty GpuConfig of {CONFIG_VERSION}; remove the rest"
    )]
    Config(String),
}

pub struct Planner<'a> {
    pub node_name: &'a str,
    pub boot_id: &'a str,
    pub inventory: &'a Inventory,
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
        if let Some(result) = results.iter().find(|result| result.pool != self.node_name) {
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
        let allocated = results.iter().map(|result| (&result.request, &result.device));
        if allocated.ne(earlier.devices.iter().map(|device| (&device.request, &device.name))) {
            return Err(Refusal::Reallocated);
        }
        self.renew(earlier)
    }

    /// An earlier record, for this boot, if its hardware is still there.
    pub fn renew(&self, mut record: Record) -> Result<Record, Refusal> {
        let is_gone =
            |held: &&HeldDevice| devices::whole_gpus(self.inventory).all(|gpu| gpu.uuid != held.uuid);
        if let Some(held) = record.devices.iter().find(is_gone) {
            return Err(Refusal::DeviceGone { device: held.name.clone(), uuid: held.uuid.clone() });
        }
        record.boot_id = self.boot_id.into();
        Ok(record)
    }

    fn device(&self, result: &DeviceRequestAllocationResult) -> Result<HeldDevice, Refusal> {
        let gpus = || devices::whole_gpus(self.inventory);
        let gpu = gpus().find(|gpu| devices::gpu_name(gpu) == result.device).ok_or_else(|| {
            let known = gpus().map(devices::gpu_name).reduce(|list, name| format!("{list}, {name}"));
            Refusal::UnknownDevice { device: result.device.clone(), known: known.unwrap_or("none".into()) }
        })?;
        Ok(HeldDevice {
            request: result.request.clone(),
            name: result.device.clone(),
            uuid: gpu.uuid.clone(),
            admin_access: result.admin_access.unwrap_or(false),
            share_id: result.share_id.clone(),
            ..Default::default()
        })
    }
}

/// Ignoring a config would run the pod without the sharing or the limits that it asked for.
fn check_config(parameters: &Value) -> Result<(), Refusal> {
    let (version, kind) = (&parameters["apiVersion"], &parameters["kind"]);
    if version != CONFIG_VERSION || kind != "GpuConfig" {
        return Err(Refusal::Config(format!("kind {kind} of {version}")));
    }
    let mut fields = parameters.as_object().into_iter().flatten();
    match fields.find(|(name, value)| !["apiVersion", "kind"].contains(&name.as_str()) && !value.is_null()) {
        Some((name, _)) => Err(Refusal::Config(format!("the field {name:?}"))),
        None => Ok(()),
    }
}
