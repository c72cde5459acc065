//! A claim's own spec, and its CDI IDs. Both are functions of its record.

use std::collections::BTreeMap;

use cdi::{ContainerEdits, Device, Spec};

use crate::claims::{HeldDevice, Record, Stage};

const KIND: &str = "k8s.gpu.nvidia.com/claim";

pub fn file_name(uid: &str) -> String {
    cdi::transient_name(KIND, uid)
}

/// The kubelet reports health under the first ID, so that is one that no other device has.
pub fn cdi_ids(record: &Record, device: &HeldDevice) -> Vec<String> {
    let own = cdi::qualified_name(KIND, &device_name(record, device));
    let base = cdi::qualified_name(super::base::KIND, &super::base::name_of(device));
    match device {
        HeldDevice { channel: Some(_), .. } => vec![own],
        _ if device.on_demand().is_some() => vec![own, base],
        _ => vec![base, own],
    }
}

pub fn spec(record: &Record) -> Spec {
    // Two requests may name one device if one has admin access. The other knows more, and comes last.
    let admin_first = record.devices.iter().filter(|device| device.admin_access).chain(record.owned());
    let distinct: BTreeMap<_, _> = admin_first.map(|device| (device_name(record, device), device)).collect();
    let devices = distinct.into_iter().map(|(name, device)| Device::new(name, edits(device)));
    Spec::new(KIND, ContainerEdits::default(), devices.collect())
}

fn device_name(record: &Record, device: &HeldDevice) -> String {
    format!("{}-{}", record.uid, device.name)
}

/// A variable for each device, since one list would be overwritten by the next device's.
fn edits(device: &HeldDevice) -> ContainerEdits {
    if let Some(channel) = &device.channel {
        return ContainerEdits { device_nodes: channel.nodes.clone(), ..Default::default() };
    }
    let (uuid, device_nodes) = match device.on_demand().map(|(_, on_demand)| &on_demand.stage) {
        Some(Stage::Made { uuid, nodes, .. }) => (uuid, nodes.clone()),
        _ => (
            device.partition.as_ref().and_then(|partition| partition.uuid.as_ref()).unwrap_or(&device.uuid),
            Vec::new(),
        ),
    };
    let variable = format!("GPU_DRA_UUID_{}={uuid}", device.name.to_uppercase().replace('-', "_"));
    ContainerEdits { env: vec![variable], device_nodes, ..Default::default() }
}
