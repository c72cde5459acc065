//! A claim's own spec, and its CDI IDs. Both are functions of its record.

use std::collections::BTreeMap;

use cdi::{ContainerEdits, Device, Spec};

use crate::claims::{HeldDevice, Record};

const KIND: &str = "k8s.gpu.nvidia.com/claim";

pub fn file_name(uid: &str) -> String {
    cdi::transient_name(KIND, uid)
}

/// The base device comes first, since the kubelet reports health under the first ID.
pub fn cdi_ids(record: &Record, device: &HeldDevice) -> Vec<String> {
    vec![
        cdi::qualified_name(super::base::KIND, &device.uuid),
        cdi::qualified_name(KIND, &device_name(record, device)),
    ]
}

pub fn spec(record: &Record) -> Spec {
    // Two requests may name one device, as when one of them has admin access.
    let distinct: BTreeMap<_, _> =
        record.devices.iter().map(|device| (device_name(record, device), device)).collect();
    let devices = distinct.into_iter().map(|(name, device)| Device::new(name, edits(device)));
    Spec::new(KIND, ContainerEdits::default(), devices.collect())
}

fn device_name(record: &Record, device: &HeldDevice) -> String {
    format!("{}-{}", record.uid, device.name)
}

/// A variable for each device, since one list would be overwritten by the next device's.
fn edits(device: &HeldDevice) -> ContainerEdits {
    let variable = format!("GPU_DRA_UUID_{}={}", device.name.to_uppercase().replace('-', "_"), device.uuid);
    ContainerEdits { env: vec![variable], ..Default::default() }
}
