//! How a pool is split into slices.

use k8s_openapi::api::resource::v1::{CounterSet, Device, ResourcePool, ResourceSliceSpec};
use sha2::{Digest, Sha256};

use super::pool::Pool;
use super::scope::Scope;

// The API server's limits for one slice.
pub(super) const MAX_DEVICES: usize = 128;
/// The lower limit that applies if any device of the slice has counters or taints.
pub(super) const MAX_DEVICES_WITH_COUNTERS_OR_TAINTS: usize = 64;
pub(super) const MAX_COUNTER_SETS: usize = 8;
const MAX_NAME_BYTES: usize = 253;

/// Where a pool's counters go. No layout with counters works both before and after Kubernetes 1.35.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    /// The feature gate `DRAPartitionableDevices` is off.
    WithoutCounters,
    /// Up to 1.34, a device can consume only the counters of its own slice.
    CountersWithDevices,
    /// From 1.35, a slice has counters or devices, never both.
    CountersApart,
}

/// The pool's slices with their names, at generation 0. An empty pool has one slice, which shows that the driver runs.
pub(super) fn slices(
    scope: &Scope,
    name: &str,
    pool: &Pool,
    layout: Layout,
) -> Vec<(String, ResourceSliceSpec)> {
    let spec = |counters: &[CounterSet], devices: &[Device]| ResourceSliceSpec {
        driver: scope.driver.clone(),
        node_name: scope.node.clone(),
        node_selector: pool.node_selector.clone(),
        all_nodes: (scope.node.is_none() && pool.node_selector.is_none()).then_some(true),
        shared_counters: (!counters.is_empty()).then(|| counters.to_vec()),
        devices: (!devices.is_empty()).then(|| devices.to_vec()),
        ..Default::default()
    };
    let (groups, mut independent, mut specs) = (pool.partitionable.iter(), pool.devices.clone(), Vec::new());
    match layout {
        Layout::WithoutCounters => {
            independent.extend(groups.flat_map(|group| group.without_counters.clone()))
        }
        Layout::CountersWithDevices => {
            specs.extend(groups.map(|group| spec(std::slice::from_ref(&group.counters), &group.devices)));
        }
        Layout::CountersApart => {
            let sets: Vec<_> = groups.clone().map(|group| group.counters.clone()).collect();
            specs.extend(sets.chunks(MAX_COUNTER_SETS).map(|sets| spec(sets, &[])));
            specs.extend(
                groups
                    .flat_map(|group| group.devices.chunks(MAX_DEVICES_WITH_COUNTERS_OR_TAINTS))
                    .map(|d| spec(&[], d)),
            );
        }
    }
    let is_tainted = independent.iter().any(|device| device.taints.is_some());
    let most = if is_tainted { MAX_DEVICES_WITH_COUNTERS_OR_TAINTS } else { MAX_DEVICES };
    // Independent devices come first, so that the scheduler uses them before it partitions more hardware.
    specs.splice(..0, independent.chunks(most).map(|devices| spec(&[], devices)));
    specs.resize(specs.len().max(1), spec(&[], &[]));

    let header = ResourcePool { name: name.into(), generation: 0, resource_slice_count: specs.len() as i64 };
    let named = |(index, spec)| {
        let slice_name = match &pool.slice_name {
            Some(first) if index == 0 => first.clone(),
            Some(first) => format!("{first}-{index:05x}"),
            None => default_slice_name(index, &scope.driver, name),
        };
        (slice_name, ResourceSliceSpec { pool: header.clone(), ..spec })
    };
    specs.into_iter().enumerate().map(named).collect()
}

/// Names are fixed, so that a repeated create can't make a duplicate. The index comes first, because from
/// Kubernetes 1.36 the scheduler tries slices in the order of their names.
fn default_slice_name(index: usize, driver: &str, pool: &str) -> String {
    let name = format!("{index:05x}-{driver}-{pool}");
    // A pool's name may contain slashes, but a slice's may not.
    if name.len() <= MAX_NAME_BYTES && !pool.contains('/') {
        name
    } else {
        format!("{index:05x}-{driver}-{:x}", Sha256::digest(pool))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slices::pool::Partitionable;

    /// The counter sets and the devices of each slice.
    fn sizes(pool: &Pool, layout: Layout) -> Vec<(usize, usize)> {
        let slices = slices(&Scope::new("d.example", Some("node")), "node", pool, layout);
        assert!(slices.iter().all(|(_, spec)| spec.pool.resource_slice_count == slices.len() as i64));
        slices
            .iter()
            .map(|(_, s)| (s.shared_counters.iter().flatten().count(), s.devices.iter().flatten().count()))
            .collect()
    }

    #[test]
    fn a_pool_is_cut_at_the_device_limit() {
        let of = |count| sizes(&Pool::new(vec![Device::default(); count]), Layout::CountersApart);
        assert_eq!([of(0), of(128), of(129)], [vec![(0, 0)], vec![(0, 128)], vec![(0, 128), (0, 1)]]);
    }

    #[test]
    fn counters_go_where_each_server_wants_them() {
        let devices = |count| vec![Device::default(); count];
        let group = Partitionable {
            counters: CounterSet::default(),
            devices: devices(65),
            without_counters: devices(1),
        };
        let pool = Pool { partitionable: vec![group; 9], ..Pool::new(devices(2)) };
        assert_eq!(sizes(&pool, Layout::WithoutCounters), [(0, 11)]);
        assert_eq!(sizes(&pool, Layout::CountersWithDevices), [vec![(0, 2)], vec![(1, 65); 9]].concat());
        assert_eq!(
            sizes(&pool, Layout::CountersApart),
            [vec![(0, 2), (8, 0), (1, 0)], [(0, 64), (0, 1)].repeat(9)].concat()
        );
    }

    #[test]
    fn slices_have_valid_names_in_the_order_of_their_devices() {
        let names = |name, pool: &Pool| {
            let slices = slices(&Scope::new("d.example", None), name, pool, Layout::WithoutCounters);
            Vec::from_iter(slices.into_iter().map(|(name, _)| name))
        };
        let pool = Pool::new(vec![Device::default(); 129]);
        assert_eq!(names("rack", &pool), ["00000-d.example-rack", "00001-d.example-rack"]);
        assert!(names("rack/1", &pool).iter().all(|name| !name.contains('/')));
        assert_eq!(names("rack", &pool.with_slice_name("own")), ["own", "own-00001"]);
    }

    #[test]
    fn the_longest_node_names_give_valid_distinct_slice_names() {
        let [a, b] =
            ["a", "b"].map(|end| default_slice_name(0, "d.example", &format!("{}{end}", "n".repeat(252))));
        assert!(a != b && a.len() <= MAX_NAME_BYTES);
    }
}
