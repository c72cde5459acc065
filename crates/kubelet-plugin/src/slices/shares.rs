//! Works around two bugs that older schedulers have with shared devices (`allowMultipleAllocations`).

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity, DeviceTaint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::layout::Layout;
use super::pool::Pool;

/// The `type` attribute of a placeholder: a device that exists only to occupy a position in a slice.
const PLACEHOLDER: &str = "placeholder";

/// A Kubernetes version `1.<minor>.<patch>`, as `(minor, patch)`.
pub(super) type Version = (u32, u32);

/// Before this version, the scheduler ignores the counters that a shared device consumes, and also allocates
/// the devices that overlap it.
const COUNTS_COUNTERS: Version = (36, 2);
/// Before this version, the scheduler allocates a request's nth device only if the nth device of the slice also has
/// free capacity. One full device then blocks all later ones. A slice for each device would crash that scheduler.
const CHECKS_THE_RIGHT_DEVICE: Version = (35, 0);
/// With this many placeholders, eight GPUs of seven partitions each still fit into one slice.
const MAX_PLACEHOLDERS: usize = 8;

/// Whether a published device is a placeholder, which works around a scheduler bug of Kubernetes 1.34.
pub fn is_placeholder(device: &Device) -> bool {
    let kind = device.attributes.as_ref().and_then(|attributes| attributes.get("type")?.string.as_deref());
    kind == Some(PLACEHOLDER)
}

pub(super) fn is_shared(device: &Device) -> bool {
    device.allow_multiple_allocations == Some(true)
}

/// Whether [`adapt`] makes some shared devices exclusive.
pub(super) fn loses_shares(pool: &Pool, version: Version) -> bool {
    version < COUNTS_COUNTERS && pool.partitionable.iter().flat_map(|group| &group.devices).any(is_shared)
}

pub(super) fn unshare(device: &mut Device) {
    device.allow_multiple_allocations = None;
    device.capacity.iter_mut().flatten().for_each(|(_, capacity)| capacity.request_policy = None);
}

/// This taint keeps a placeholder from being allocated through a DeviceClass that does not test `type`.
pub(super) fn placeholder_taint(driver: &str) -> DeviceTaint {
    // Without a fixed time the API server would add the current one, and the stored slice would differ.
    let time_added = Some(Time(Timestamp::UNIX_EPOCH));
    DeviceTaint {
        key: format!("{driver}/{PLACEHOLDER}"),
        effect: "NoSchedule".into(),
        value: None,
        time_added,
    }
}

/// Changes the pool so that this version's scheduler allocates it correctly. Each placeholder gets `taint`.
pub(super) fn adapt(pool: &mut Pool, layout: Layout, version: Version, taint: Option<DeviceTaint>) {
    if loses_shares(pool, version) {
        pool.partitionable.iter_mut().flat_map(|group| &mut group.devices).for_each(unshare);
    }
    if version < CHECKS_THE_RIGHT_DEVICE {
        let groups = pool.partitionable.iter().filter(|_| layout == Layout::WithoutCounters);
        let independent = pool.devices.iter().chain(groups.flat_map(|group| &group.without_counters));
        let placeholders = placeholders(&Vec::from_iter(independent.filter(|device| is_shared(device))));
        let taints = taint.map(|taint| vec![taint]);
        pool.devices
            .splice(..0, placeholders.into_iter().map(|device| Device { taints: taints.clone(), ..device }));
    }
}

/// Devices that always have free capacity, for the first positions. A single shared device blocks no other, so it needs none.
fn placeholders(shared: &[&Device]) -> Vec<Device> {
    let [first, _, ..] = shared else { return Vec::new() };
    // A selector that reads an attribute which a device lacks fails the whole allocation.
    let mut attributes = first.attributes.clone().unwrap_or_default();
    for text in attributes.values_mut().filter_map(|attribute| attribute.string.as_mut()) {
        *text = PLACEHOLDER.into();
    }
    attributes
        .insert("type".into(), DeviceAttribute { string: Some(PLACEHOLDER.into()), ..Default::default() });
    let ample = DeviceCapacity { value: Quantity("1Pi".into()), request_policy: None };
    let names = shared.iter().flat_map(|device| device.capacity.iter().flatten()).map(|(name, _)| name);
    let template = Device {
        attributes: Some(attributes),
        capacity: Some(names.map(|name| (name.clone(), ample.clone())).collect()),
        ..Default::default()
    };
    let numbered = |n| Device { name: format!("{PLACEHOLDER}-{n}"), ..template.clone() };
    (0..shared.len().min(MAX_PLACEHOLDERS)).map(numbered).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slices::pool::Partitionable;

    #[test]
    fn each_workaround_ends_with_the_version_that_fixes_its_bug() {
        let shared = Device { allow_multiple_allocations: Some(true), ..Default::default() };
        let group = Partitionable {
            counters: Default::default(),
            devices: vec![shared.clone()],
            without_counters: vec![shared.clone()],
        };
        let adapted = |layout, version| {
            let mut pool = Pool { partitionable: vec![group.clone()], ..Pool::new(vec![shared.clone(); 2]) };
            adapt(&mut pool, layout, version, None);
            (
                pool.devices.iter().take_while(|device| is_placeholder(device)).count(),
                is_shared(&pool.partitionable[0].devices[0]),
            )
        };
        assert_eq!(adapted(Layout::WithoutCounters, (34, 3)), (3, false));
        assert_eq!(adapted(Layout::CountersWithDevices, (34, 3)), (2, false));
        assert_eq!(
            [(35, 6), (36, 1), (36, 2), (37, 0)].map(|version| adapted(Layout::CountersApart, version)),
            [(0, false), (0, false), (0, true), (0, true)]
        );
    }
}
