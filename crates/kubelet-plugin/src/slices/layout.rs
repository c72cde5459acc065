//! How a pool is cut into slices.

use k8s_openapi::api::resource::v1::{CounterSet, Device, ResourcePool, ResourceSliceSpec};
use sha2::{Digest, Sha256};

use super::limits::{MAX_COUNTER_SETS, MAX_DEVICES, MAX_ELABORATE_DEVICES};

const MAX_NAME_BYTES: usize = 253;

/// All that a driver offers on one node. Devices are in the order in which the scheduler should try them.
/// Across several slices, it does so only from Kubernetes 1.36.
///
/// Where the API server drops taints, a tainted device is left out. On Kubernetes 1.34, a slice with shared devices
/// may begin with [placeholders](crate::is_placeholder), so each of the driver's classes must test the attribute `type`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Pool {
    /// Devices that share nothing.
    pub devices: Vec<Device>,
    /// Hardware that can be cut up in several ways.
    pub partitionable: Vec<Partitionable>,
}

/// Overlapping devices, of which the scheduler gives out only as many as their counters allow.
#[derive(Clone, Debug, PartialEq)]
pub struct Partitionable {
    /// What they share.
    pub counters: CounterSet,
    /// They consume from no other set.
    pub devices: Vec<Device>,
    /// What to offer instead where the API server drops counters. These must not overlap.
    pub without_counters: Vec<Device>,
}

/// What an API server does with counters. No layout works on both sides of 1.35.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    /// Its feature gate is off.
    WithoutCounters,
    /// Up to 1.34, a device consumes only from its own slice.
    CountersWithDevices,
    /// From 1.35, a slice has counters or devices, never both.
    CountersApart,
}

impl Pool {
    /// A pool of independent devices.
    pub fn new(devices: Vec<Device>) -> Self {
        Self { devices, partitionable: Vec::new() }
    }

    /// Every device that may be published.
    pub fn all_devices(&self) -> impl Iterator<Item = &Device> {
        let parts =
            self.partitionable.iter().flat_map(|group| group.devices.iter().chain(&group.without_counters));
        self.devices.iter().chain(parts)
    }

    /// Keeps the devices for which `keep` is true. It may change them too.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Device) -> bool) {
        let groups =
            self.partitionable.iter_mut().flat_map(|group| [&mut group.devices, &mut group.without_counters]);
        groups.chain([&mut self.devices]).for_each(|devices| devices.retain_mut(&mut keep));
    }

    /// The slices by name, at generation 0. An empty pool has one, which shows that the driver runs.
    pub(super) fn slices(
        &self,
        driver: &str,
        node: &str,
        layout: Layout,
    ) -> Vec<(String, ResourceSliceSpec)> {
        let spec = |counters: &[CounterSet], devices: &[Device]| ResourceSliceSpec {
            driver: driver.into(),
            node_name: Some(node.into()),
            shared_counters: (!counters.is_empty()).then(|| counters.to_vec()),
            devices: (!devices.is_empty()).then(|| devices.to_vec()),
            ..Default::default()
        };
        let (groups, mut independent, mut specs) =
            (self.partitionable.iter(), self.devices.clone(), Vec::new());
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
                        .flat_map(|group| group.devices.chunks(MAX_ELABORATE_DEVICES))
                        .map(|d| spec(&[], d)),
                );
            }
        }
        let is_tainted = independent.iter().any(|device| device.taints.is_some());
        let most = if is_tainted { MAX_ELABORATE_DEVICES } else { MAX_DEVICES };
        // These come first, so that what is there already is used before more is cut up.
        specs.splice(..0, independent.chunks(most).map(|devices| spec(&[], devices)));
        specs.resize(specs.len().max(1), spec(&[], &[]));

        let pool =
            ResourcePool { name: node.into(), generation: 0, resource_slice_count: specs.len() as i64 };
        let named = |(index, spec)| {
            (slice_name(index, driver, node), ResourceSliceSpec { pool: pool.clone(), ..spec })
        };
        specs.into_iter().enumerate().map(named).collect()
    }
}

/// Fixed names can't be created twice, and from Kubernetes 1.36 the scheduler tries slices in the order of their
/// names. Before that, only the order within a slice counts.
fn slice_name(index: usize, driver: &str, node: &str) -> String {
    let name = format!("{index:05x}-{driver}-{node}");
    if name.len() <= MAX_NAME_BYTES {
        name
    } else {
        format!("{index:05x}-{driver}-{:x}", Sha256::digest(node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counter sets and the devices of each slice.
    fn sizes(pool: &Pool, layout: Layout) -> Vec<(usize, usize)> {
        let slices = pool.slices("d.example", "node", layout);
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
        let pool = Pool { devices: devices(2), partitionable: vec![group; 9] };
        assert_eq!(sizes(&pool, Layout::WithoutCounters), [(0, 11)]);
        assert_eq!(sizes(&pool, Layout::CountersWithDevices), [vec![(0, 2)], vec![(1, 65); 9]].concat());
        assert_eq!(
            sizes(&pool, Layout::CountersApart),
            [vec![(0, 2), (8, 0), (1, 0)], [(0, 64), (0, 1)].repeat(9)].concat()
        );
    }

    #[test]
    fn the_longest_node_names_give_valid_distinct_slice_names() {
        let [a, b] = ["a", "b"].map(|end| slice_name(0, "d.example", &format!("{}{end}", "n".repeat(252))));
        assert!(a != b && a.len() <= MAX_NAME_BYTES);
    }
}
