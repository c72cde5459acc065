//! A claim's own spec, and its CDI IDs.

use std::collections::BTreeMap;

use cdi::{ContainerEdits, Device, Spec, SpecDir};

use super::{edits, grants};
use crate::claims::{HeldDevice, Record, Stage};
use crate::node::Node;

const KIND: &str = "k8s.gpu.nvidia.com/claim";

pub fn file_name(uid: &str) -> String {
    cdi::transient_name(KIND, uid)
}

/// The kubelet reports health under the first ID, so that is one that no other device has.
pub fn cdi_ids(record: &Record, device: &HeldDevice) -> Vec<String> {
    let own = own_id(&record.uid, &device.name);
    let base = cdi::qualified_name(super::base::KIND, &super::base::name_of(device));
    match device {
        _ if record.is_adopted() => device.adopted_ids.clone(),
        HeldDevice { channel: Some(_), .. } => vec![own],
        _ if device.on_demand().is_some() => vec![own, base],
        _ => vec![base, own],
    }
}

/// The Go driver's has the same form.
pub fn own_id(uid: &str, device: &str) -> String {
    cdi::qualified_name(KIND, &device_name(uid, device))
}

/// It is a function of the record alone, unless that is adopted: the Go driver's IDs don't lead to the base
/// spec, so this one needs all of its edits too. `None` if the node does not show those now.
pub fn spec(record: &Record, node: Option<&Node>) -> Option<Spec> {
    let stands_alone = record.is_adopted();
    // Two requests may name one device if one has admin access. The other knows more, and comes last.
    let admin_first = record.devices.iter().filter(|device| device.admin_access).chain(record.owned());
    let distinct: BTreeMap<_, _> =
        admin_first.map(|device| (device_name(&record.uid, &device.name), device)).collect();
    let device = |(name, held): (String, &HeldDevice)| {
        let mut edits = own_edits(held);
        if stands_alone {
            edits.device_nodes.extend(edits::held(node?, held)?.device_nodes);
        }
        Some(Device::new(name, edits))
    };
    let shared = if stands_alone { edits::driver(node?) } else { ContainerEdits::default() };
    Some(Spec::new(KIND, shared, distinct.into_iter().map(device).collect::<Option<_>>()?))
}

/// The numbers of a held device's own nodes. The file adds those of an adopted claim, if it can be read.
pub fn numbers_of(specs: &SpecDir, uid: &str, held: &HeldDevice) -> Vec<device_cgroup::Device> {
    let written = specs.read(&file_name(uid)).into_iter().flatten().flat_map(|spec| spec.devices);
    let own = written.filter(|device| device.name == device_name(uid, &held.name));
    let edits: Vec<_> = own.map(|device| device.container_edits).chain([own_edits(held)]).collect();
    edits.iter().flat_map(grants::numbers).collect()
}

fn device_name(uid: &str, device: &str) -> String {
    format!("{uid}-{device}")
}

/// A variable for each device, since one list would be overwritten by the next device's.
fn own_edits(device: &HeldDevice) -> ContainerEdits {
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
