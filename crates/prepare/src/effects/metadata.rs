//! Gives each request's containers its device metadata file.
//!
//! The mounts are edits of the devices, with no CDI ID of their own. The kubelet keeps a claim's IDs, and after a
//! rollback to a release without this effect such an ID would not resolve.

use std::collections::BTreeMap;

use cdi::Mount;
use k8s_openapi::api::resource::v1::DeviceAttribute;
use model::devices::{self, Bus, Use};
use model::plan::Draft;
use model::record::{DeviceKind, HeldDevice, HeldMetadata, Record};
use node::NodeSnapshot;
use node::device_metadata::{ClaimMetadata, Described, check_names};

use super::effect::Effect;
use crate::context::Context;
use crate::error::Error;

pub struct Metadata;

impl Effect for Metadata {
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        if !context.policy.device_metadata {
            return Ok(());
        }
        let requests = draft.devices.iter().map(|device| device.request.as_str());
        let pod_claim_name =
            check_names(draft.pod_claim_name, requests).map_err(|cause| Error::Refused(cause.into()))?;
        for device in draft.devices.iter_mut() {
            device.metadata =
                Some(HeldMetadata { pod_claim_name: pod_claim_name.clone(), ..Default::default() });
        }
        Ok(())
    }

    /// Every prepare reads the attributes again, because a reboot may bring another driver or PCI address.
    fn admit(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        refresh(context, record, Some(node));
        Ok(())
    }

    fn apply(&self, context: &Context, record: &mut Record, _: &NodeSnapshot) -> Result<(), Error> {
        write(context, record)
    }

    fn apply_without_driver(&self, context: &Context, record: &mut Record) -> Result<(), Error> {
        refresh(context, record, None);
        context.store.claims.write(record)?;
        write(context, record)
    }

    /// A container may restart after a driver upgrade, with no prepare.
    fn maintain(&self, context: &Context, record: &Record, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        let mut record = record.clone();
        refresh(context, &mut record, node);
        write(context, &record)
    }

    fn on_release(&self, context: &Context, record: &Record) {
        if record.devices.iter().any(|device| device.metadata.is_some())
            && let Err(error) = context.store.device_metadata.remove(&record.uid)
        {
            tracing::warn!("the next sweep will remove the claim's metadata: {error}");
        }
    }

    fn sweep(&self, context: &Context, _: Option<&NodeSnapshot>) -> Result<(), Error> {
        let store = &context.store;
        for uid in store.device_metadata.uids()?.iter().filter(|uid| !store.claims.has(uid)) {
            if let Some(_lock) = store.locks.try_claim(uid)?
                && !store.claims.has(uid)
            {
                store.device_metadata.remove(uid)?;
            }
        }
        Ok(())
    }
}

/// The attributes in the device's ResourceSlice. `None` if the node does not offer the device at the moment.
fn attributes(
    held: &HeldDevice,
    node: Option<&NodeSnapshot>,
    bus: &Bus,
) -> Option<BTreeMap<String, DeviceAttribute>> {
    match &held.kind {
        DeviceKind::ImexChannel(channel) => Some(model::imex::attributes(channel.number)),
        DeviceKind::Vfio(vfio) => bus.vfio_device(bus.at(vfio.address)?).attributes,
        DeviceKind::Gpu | DeviceKind::Mig(_) => {
            let catalogue = node?.catalogue();
            let offered = catalogue.allocatable(catalogue.inventory.gpu(&held.uuid)?, Use::OnDemand);
            let mut device = devices::device(
                catalogue.inventory,
                offered.iter().find(|own| own.suffix() == held.suffix())?,
            );
            if held.kind == DeviceKind::Gpu {
                bus.add_fabric_attributes(&held.uuid, &mut device);
            }
            device.attributes
        }
    }
}

/// Keeps the recorded attributes of a device that the node does not offer at the moment.
fn refresh(context: &Context, record: &mut Record, node: Option<&NodeSnapshot>) {
    for device in record.devices.iter_mut().filter(|device| device.metadata.is_some()) {
        if let (Some(attributes), Some(metadata)) =
            (attributes(device, node, &context.bus()), &mut device.metadata)
        {
            metadata.attributes = attributes;
        }
    }
}

/// The mount of the file of this device's request, if it has one.
pub fn mount(context: &Context, record: &Record, device: &HeldDevice) -> Option<Mount> {
    Some(
        files_of(context, record, device.metadata.as_ref()?.pod_claim_name.as_deref()).mount(&device.request),
    )
}

fn write(context: &Context, record: &Record) -> Result<(), Error> {
    let Some(first) = record.devices.iter().find_map(|device| device.metadata.as_ref()) else {
        return Ok(());
    };
    let described = record.devices.iter().filter_map(|device| {
        let (pool, attributes) =
            (device.pool(&context.node_name), device.metadata.as_ref()?.attributes.clone());
        Some(Described { request: &device.request, pool, name: &device.name, attributes })
    });
    Ok(files_of(context, record, first.pod_claim_name.as_deref()).write(described)?)
}

pub(super) fn files_of<'a>(
    context: &'a Context,
    record: &'a Record,
    pod_claim_name: Option<&'a str>,
) -> ClaimMetadata<'a> {
    let (store, Record { uid, namespace, name, .. }) = (&context.store, record);
    ClaimMetadata {
        files: &store.device_metadata,
        driver: store.driver,
        uid,
        namespace,
        name,
        pod_claim_name,
    }
}
