//! Device metadata (KEP-5304): each request's containers get a file with the attributes of its devices.
//!
//! The mounts are edits of the devices, with no CDI ID of their own. The kubelet keeps a claim's IDs, and after a
//! rollback to a release without this effect such an ID would not resolve.

use std::collections::BTreeMap;

use cdi::Mount;
use k8s_openapi::api::resource::v1::DeviceAttribute;
use model::devices::{self, Use};
use model::plan::Draft;
use model::record::{DeviceKind, HeldDevice, HeldMetadata, Record};
use node::NodeSnapshot;
use node::specs::edits;
use serde_json::{Value, json};

use super::effect::Effect;
use crate::context::Context;
use crate::error::Error;

const IN_CONTAINER: &str = "/var/run/kubernetes.io/dra-device-attributes";
const MAX_LABEL_BYTES: usize = 63;

pub struct Metadata;

impl Effect for Metadata {
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        if !context.policy.device_metadata {
            return Ok(());
        }
        let pod_claim_name = draft.pod_claim_name.filter(|name| !name.is_empty());
        if let Some(name) = pod_claim_name {
            check_label("the annotation resource.kubernetes.io/pod-claim-name", name)?;
        }
        for device in draft.devices.iter_mut() {
            check_label("the request's name", device.main_request())?;
            device.metadata =
                Some(HeldMetadata { pod_claim_name: pod_claim_name.map(String::from), ..Default::default() });
        }
        Ok(())
    }

    /// Every prepare reads the attributes again, because a reboot may bring another driver or PCI address.
    fn admit(&self, _: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        refresh(record, node);
        Ok(())
    }

    fn apply(&self, context: &Context, record: &mut Record, _: &NodeSnapshot) -> Result<(), Error> {
        write(context, record)
    }

    /// A container may restart after a driver upgrade, with no prepare.
    fn maintain(&self, context: &Context, record: &Record, node: &NodeSnapshot) -> Result<(), Error> {
        let mut record = record.clone();
        refresh(&mut record, node);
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

/// Both names become part of a path.
fn check_label(subject: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    if (1..=MAX_LABEL_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) && !name.ends_with('-') {
        return Ok(());
    }
    let shown = String::from_iter(name.chars().take(MAX_LABEL_BYTES + 1));
    Err(Error::Refused(
        format!(
            "{subject} is {shown:?}, but the device metadata's path needs a DNS label; \
             use up to {MAX_LABEL_BYTES} lower-case letters, digits and dashes"
        )
        .into(),
    ))
}

/// The attributes in the device's ResourceSlice. `None` if the node does not offer the device at the moment.
fn attributes(held: &HeldDevice, node: &NodeSnapshot) -> Option<BTreeMap<String, DeviceAttribute>> {
    match &held.kind {
        DeviceKind::ImexChannel(channel) => Some(model::imex::attributes(channel.number)),
        DeviceKind::Gpu | DeviceKind::Mig(_) => {
            let offered = node.catalogue().allocatable(node.inventory.gpu(&held.uuid)?, Use::OnDemand);
            let own = offered.iter().find(|device| device.suffix() == held.suffix())?;
            devices::device(&node.inventory, own).attributes
        }
    }
}

/// Keeps the recorded attributes of a device that the node does not offer at the moment.
fn refresh(record: &mut Record, node: &NodeSnapshot) {
    for device in record.devices.iter_mut().filter(|device| device.metadata.is_some()) {
        if let (Some(attributes), Some(metadata)) = (attributes(device, node), &mut device.metadata) {
            metadata.attributes = attributes;
        }
    }
}

/// The mount of the file of this device's request, if it has one.
pub fn mount(context: &Context, record: &Record, device: &HeldDevice) -> Option<Mount> {
    let claim = match &device.metadata.as_ref()?.pod_claim_name {
        Some(name) => format!("resourceclaimtemplates/{name}"),
        None => format!("resourceclaims/{}", record.name),
    };
    let (store, request) = (&context.store, device.main_request());
    let place = format!("{IN_CONTAINER}/{claim}/{request}/{}-metadata.json", store.driver);
    Some(edits::bind(&store.device_metadata.path(&record.uid, request), &place, "ro"))
}

fn write(context: &Context, record: &Record) -> Result<(), Error> {
    let mut requests = BTreeMap::<_, Vec<_>>::new();
    for (device, metadata) in record.devices.iter().filter_map(|own| Some((own, own.metadata.as_ref()?))) {
        requests.entry(device.main_request()).or_default().push((device, metadata));
    }
    for (request, devices) in requests {
        let content = format!("{:#}\n", document(context, record, &devices));
        let file = context.store.device_metadata.write(&record.uid, request, content.as_bytes())?;
        driver_volume::share_with_containers(&file).map_err(|cause| store::Error::Io(file, cause))?;
    }
    Ok(())
}

/// The `DeviceMetadata` object of one request, which has at least one device.
fn document(context: &Context, record: &Record, devices: &[(&HeldDevice, &HeldMetadata)]) -> Value {
    let described = devices.iter().map(|(device, metadata)| {
        json!({"driver": context.store.driver.0, "pool": device.pool(&context.node_name), "name": device.name,
               "attributes": metadata.attributes})
    });
    let (first, metadata) = devices[0];
    let mut document = json!({
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": {"name": record.name, "namespace": record.namespace, "uid": record.uid, "generation": 1},
        "requests": [{"name": first.request, "devices": Value::from_iter(described)}],
    });
    if let Some(name) = &metadata.pod_claim_name {
        document["podClaimName"] = name.as_str().into();
    }
    document
}
