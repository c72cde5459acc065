//! Keeps two faults of older schedulers away from devices that several claims may have.

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity, DeviceTaint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::layout::{Layout, Pool};

/// The `type` attribute of a device that only fills a place in a slice.
const PLACEHOLDER: &str = "placeholder";

/// The minor and the patch of a version of Kubernetes 1.
pub(super) type Version = (u32, u32);

/// Before this version, a scheduler forgets the counters that a shared device consumes, and gives
/// out the devices that overlap it.
const COUNTS_COUNTERS: Version = (36, 2);
/// Before this one, it gives a request its nth device only if the nth of that slice has room too. So one
/// full device blocks all behind it, and a slice for each device crashes it.
const CHECKS_THE_RIGHT_DEVICE: Version = (35, 0);
/// With these, eight GPUs of seven partitions still fit one slice.
const MAX_PLACEHOLDERS: usize = 8;

/// Whether a published device only fills a place, for the scheduler of Kubernetes 1.34.
pub fn is_placeholder(device: &Device) -> bool {
    let kind = device.attributes.as_ref().and_then(|attributes| attributes.get("type")?.string.as_deref());
    kind == Some(PLACEHOLDER)
}

pub(super) fn is_shared(device: &Device) -> bool {
    device.allow_multiple_allocations == Some(true)
}

/// Whether [`adapt`] takes the shares of some devices away.
pub(super) fn loses_shares(pool: &Pool, version: Version) -> bool {
    version < COUNTS_COUNTERS && pool.partitionable.iter().flat_map(|group| &group.devices).any(is_shared)
}

pub(super) fn unshare(device: &mut Device) {
    device.allow_multiple_allocations = None;
    device.capacity.iter_mut().flatten().for_each(|(_, capacity)| capacity.request_policy = None);
}

/// Keeps a class that does not test `type` off a placeholder.
pub(super) fn placeholder_taint(driver: &str) -> DeviceTaint {
    // With a time of its own, since the server would add one.
    let time_added = Some(Time(Timestamp::UNIX_EPOCH));
    DeviceTaint {
        key: format!("{driver}/{PLACEHOLDER}"),
        effect: "NoSchedule".into(),
        value: None,
        time_added,
    }
}

/// Makes a pool one that the scheduler of this version allocates rightly. Each placeholder gets `taint`.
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

/// Devices that always have room. A lone shared device blocks nothing, and needs none.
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
    use super::super::Partitionable;
    use super::*;

    #[test]
    fn each_remedy_ends_with_its_fault() {
        let shared = Device { allow_multiple_allocations: Some(true), ..Default::default() };
        let group = Partitionable {
            counters: Default::default(),
            devices: vec![shared.clone()],
            without_counters: vec![shared.clone()],
        };
        let adapted = |layout, version| {
            let mut pool = Pool { devices: vec![shared.clone(); 2], partitionable: vec![group.clone()] };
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
