//! The pool of devices that a node publishes.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::api::resource::v1::{Device, DeviceTaint};
use kubelet_plugin::{Partitionable, Pool};
use nvidia::Gpu;

use super::allocatable::{Allocatable, Kind, gpu_name};
use super::attributes::device;
use super::bus::{Bus, is_vfio};
use super::catalogue::{Catalogue, Use};
use super::counters;
use super::location::DeviceLocation;

/// Builds the pool of these GPUs' devices, and of the GPUs that only the bus shows. `held` has the UUIDs of the GPUs
/// that claims hold, `profiles` limits the partitions on demand unless it is empty, and `taints` returns the
/// taints for a device's location.
pub fn pool(
    catalogue: Catalogue<'_>,
    gpus: &[(&Gpu, Use)],
    held: &BTreeSet<String>,
    profiles: &[String],
    taints: impl Fn(&DeviceLocation) -> Vec<DeviceTaint>,
) -> Pool {
    let (bus, mut pool, mut locations) = (catalogue.bus, Pool::default(), HashMap::new());
    let is_for_containers = |gpu: &Gpu| {
        !catalogue.holdings.renamed.contains(&gpu.uuid)
            && bus.gpu(&gpu.uuid).is_none_or(|own| !own.is_passed_through && !own.is_withheld)
    };
    for (gpu, usage) in gpus.iter().filter(|(gpu, _)| is_for_containers(gpu)) {
        let mut allocatable = catalogue.allocatable(gpu, *usage);
        allocatable.retain(|candidate| is_offered(candidate, profiles));
        locations.extend(
            allocatable
                .iter()
                .chain(&catalogue.allocatable(gpu, Use::CurrentLayout))
                .map(|candidate| (candidate.name(), candidate.location())),
        );
        let whole = allocatable.iter().find(|candidate| matches!(candidate.kind, Kind::Whole));
        let vfio = bus.offered().find(|own| own.uuid == gpu.uuid && whole.is_some());
        let mut group = if allocatable.iter().any(|candidate| matches!(candidate.kind, Kind::OnDemand(..))) {
            counters::partitionable(catalogue, gpu, &allocatable)
        } else if let Some(whole) = vfio.and(whole) {
            counters::undivided(gpu, device(catalogue.inventory, whole))
        } else {
            pool.devices.extend(allocatable.iter().map(|candidate| device(catalogue.inventory, candidate)));
            continue;
        };
        if let Some(vfio) = vfio {
            add_vfio(&mut group, gpu, bus.vfio_device(vfio), held.contains(&gpu.uuid));
        }
        pool.partitionable.push(group);
    }
    pool.devices.extend(only_for_vms(bus, catalogue));
    locations.extend(bus.offered().map(|gpu| (gpu.name.clone(), DeviceLocation::whole(&gpu.uuid))));
    pool.retain(|device| {
        let Some(location) = locations.get(&device.name) else { return false };
        if location.placement.is_none() && !is_vfio(&device.name) {
            bus.add_fabric_attributes(&location.gpu, device);
        }
        device.taints = Some(taints(location)).filter(|taints| !taints.is_empty());
        !catalogue.holdings.withheld.iter().any(|withheld| withheld.overlaps(location))
    });
    pool
}

/// A partition that a claim has stays published, or the scheduler would not count what it uses.
fn is_offered(candidate: &Allocatable<'_>, profiles: &[String]) -> bool {
    let Kind::OnDemand(profile, placement) = candidate.kind else { return true };
    let exists = candidate
        .gpu
        .mig
        .instances
        .iter()
        .any(|own| own.profile_id == profile.id && own.placement == placement);
    profiles.is_empty() || profiles.contains(&profile.name) || exists
}

/// The VFIO device consumes what the whole GPU does. Without counters, only its withdrawal keeps the two apart.
fn add_vfio(group: &mut Partitionable, gpu: &Gpu, vfio: Device, is_held: bool) {
    let whole = group.devices.iter().find(|device| device.name == gpu_name(gpu));
    let consumes_counters = whole.and_then(|whole| whole.consumes_counters.clone());
    group.devices.push(Device { consumes_counters, ..vfio.clone() });
    group.without_counters.extend((!is_held).then_some(vfio));
}

fn only_for_vms<'a>(bus: &'a Bus, catalogue: Catalogue<'a>) -> impl Iterator<Item = Device> {
    let gpus = bus.offered().filter(|gpu| gpu.is_reserved_for_vms());
    gpus.filter(move |gpu| gpu.is_passed_through || catalogue.inventory.gpu(&gpu.uuid).is_none())
        .map(|gpu| bus.vfio_device(gpu))
}
