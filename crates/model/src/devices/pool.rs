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

/// The devices of these GPUs. `taints` gives those of a piece of hardware.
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
                .chain(&catalogue.allocatable(gpu, Use::AsItIs))
                .map(|offer| (offer.name(), offer.location())),
        );
        if allocatable.iter().any(|offer| matches!(offer.kind, Kind::OnDemand(..))) {
            pool.partitionable.push(counters::partitionable(catalogue, gpu, &allocatable));
        } else {
            pool.devices.extend(allocatable.iter().map(|offer| device(catalogue.inventory, offer)));
        }
    }
    pool.retain(|device| {
        let Some(location) = locations.get(&device.name) else { return false };
        device.taints = Some(taints(location)).filter(|taints| !taints.is_empty());
        !catalogue.holdings.withheld.iter().any(|withheld| withheld.overlaps(location))
    });
    pool
}
