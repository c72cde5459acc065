//! The pool of devices that a node publishes.

use std::collections::HashMap;

use k8s_openapi::api::resource::v1::DeviceTaint;
use kubelet_plugin::Pool;
use nvidia::Gpu;

use super::allocatable::Kind;
use super::attributes::device;
use super::catalogue::{Catalogue, Use};
use super::counters;
use super::location::DeviceLocation;

/// Builds the pool of these GPUs' devices. `taints` returns the taints for a device's location.
pub fn pool(
    catalogue: Catalogue<'_>,
    gpus: &[(&Gpu, Use)],
    taints: impl Fn(&DeviceLocation) -> Vec<DeviceTaint>,
) -> Pool {
    let (mut pool, mut locations) = (Pool::default(), HashMap::new());
    for (gpu, usage) in gpus.iter().filter(|(gpu, _)| !catalogue.holdings.renamed.contains(&gpu.uuid)) {
        let allocatable = catalogue.allocatable(gpu, *usage);
        locations.extend(
            allocatable
                .iter()
                .chain(&catalogue.allocatable(gpu, Use::CurrentLayout))
                .map(|candidate| (candidate.name(), candidate.location())),
        );
        if allocatable.iter().any(|candidate| matches!(candidate.kind, Kind::OnDemand(..))) {
            pool.partitionable.push(counters::partitionable(catalogue, gpu, &allocatable));
        } else {
            pool.devices.extend(allocatable.iter().map(|candidate| device(catalogue.inventory, candidate)));
        }
    }
    pool.retain(|device| {
        let Some(location) = locations.get(&device.name) else { return false };
        device.taints = Some(taints(location)).filter(|taints| !taints.is_empty());
        !catalogue.holdings.withheld.iter().any(|withheld| withheld.overlaps(location))
    });
    pool
}
