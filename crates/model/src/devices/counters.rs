//! The counters with which the scheduler keeps the forms of one GPU from overlapping.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{Counter, CounterSet, Device, DeviceCounterConsumption};
use kubelet_plugin::{Partitionable, binary_quantity};
use nvidia::{Gpu, Placement, Resources};

use super::attributes::{capacities, count, device};
use super::{Allocatable, Catalogue, Kind, Use, gpu_name};

/// The counter names of the engines, in the order of [`Resources::engines`].
const ENGINES: [&str; 6] =
    ["multiprocessors", "copy-engines", "decoders", "encoders", "jpeg-engines", "ofa-engines"];

/// Builds one GPU's counter set and devices. Partitions that were not created for a claim consume no counters: their
/// resources are left out of the set, and no overlapping device is published.
pub fn partitionable(catalogue: Catalogue<'_>, gpu: &Gpu, allocatable: &[Allocatable<'_>]) -> Partitionable {
    let (mig, set, others) = (&gpu.mig, set_name(gpu), catalogue.others_placements(gpu));
    let taken = mig.instances.iter().filter(|instance| others.contains(&instance.placement));
    let mut taken = taken.filter_map(|instance| Some(mig.profile(instance.profile_id)?.resources));
    let free = taken.try_fold(mig.total(), Resources::without).unwrap_or_default();

    let usage = |candidate: &Allocatable<'_>| match candidate.kind {
        Kind::Existing(_) => None,
        Kind::OnDemand(profile, placement) => Some((profile.resources, placement)),
        Kind::Whole => Some((free, mig.whole())),
    };
    // The scheduler pays for each counter, so leave out an engine that the memory slices already keep from running out.
    let usages = Vec::from_iter(allocatable.iter().filter_map(usage));
    let is_scarce =
        std::array::from_fn(|engine| most_in_use(&usages, engine, mig.whole()) > free.engines[engine]);
    let counters = |resources, placement| counters(resources, placement, is_scarce);

    let consuming = |candidate: &Allocatable<'_>| {
        let mut device = device(catalogue.inventory, candidate);
        let Some((resources, placement)) = usage(candidate) else { return device };
        if matches!(candidate.kind, Kind::Whole) {
            device.capacity = Some(capacities(free));
        }
        let mut counters = counters(resources, placement);
        counters.retain(|_, counter| counter.value != count(0));
        Device {
            consumes_counters: Some(vec![DeviceCounterConsumption { counter_set: set.clone(), counters }]),
            ..device
        }
    };
    Partitionable {
        devices: allocatable.iter().map(consuming).collect(),
        without_counters: catalogue
            .allocatable(gpu, Use::CurrentLayout)
            .iter()
            .map(|candidate| device(catalogue.inventory, candidate))
            .collect(),
        counters: CounterSet { name: set, counters: counters(free, mig.whole()) },
    }
}

/// The group of a GPU that has no form besides the whole. One counter stands for all of it.
pub fn undivided(gpu: &Gpu, whole: Device) -> Partitionable {
    let (name, counters) = (set_name(gpu), BTreeMap::from([("gpu".into(), Counter { value: count(1) })]));
    let all = DeviceCounterConsumption { counter_set: name.clone(), counters: counters.clone() };
    Partitionable {
        devices: vec![Device { consumes_counters: Some(vec![all]), ..whole.clone() }],
        without_counters: vec![whole],
        counters: CounterSet { name, counters },
    }
}

fn set_name(gpu: &Gpu) -> String {
    format!("{}-counter-set", gpu_name(gpu))
}

/// The most of one engine that devices can use at once without overlapping.
fn most_in_use(usages: &[(Resources, Placement)], engine: usize, whole: Placement) -> u32 {
    // For each slice, the most that fits before it.
    let mut most = BTreeMap::<u32, u32>::new();
    let mut so_far = 0;
    for end in whole.slices().map(|slice| slice + 1) {
        for (resources, placement) in usages.iter().filter(|(_, placement)| placement.slices().end == end) {
            let before = most.get(&placement.start).copied().unwrap_or(0);
            so_far = so_far.max(before.saturating_add(resources.engines[engine]));
        }
        most.insert(end, so_far);
    }
    so_far
}

/// `memory` always stays, because Kueue and the Cluster Autoscaler measure a partition by it.
fn counters(
    resources: Resources,
    placement: Placement,
    is_scarce: [bool; ENGINES.len()],
) -> BTreeMap<String, Counter> {
    let engines =
        ENGINES.into_iter().zip(resources.engines).zip(is_scarce).filter(|(_, is_scarce)| *is_scarce);
    let engines = engines.map(|((name, amount), _)| (name.into(), count(amount)));
    let slices = placement.slices().map(|slice| (format!("memory-slice-{slice}"), count(1)));
    let memory = ("memory".into(), binary_quantity(resources.memory_mib << 20));
    engines.chain(slices).chain([memory]).map(|(name, value)| (name, Counter { value })).collect()
}
