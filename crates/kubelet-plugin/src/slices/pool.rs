//! The devices that a driver wants to publish.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::{CounterSet, Device};

/// Pools by name. A name must be unique among all of the driver's pools in the cluster, so a node-local pool's
/// name should include its node's.
pub type Pools = BTreeMap<String, Pool>;

/// The devices of one pool, in the order in which the scheduler should try them. Before Kubernetes 1.36, the
/// scheduler follows that order only within a slice.
///
/// If the API server drops taints, tainted devices are left out. On Kubernetes 1.34, a slice with shared devices
/// may begin with [placeholders](crate::is_placeholder), so each of the driver's DeviceClasses must test the
/// attribute `type`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Pool {
    /// Devices that are independent of each other.
    pub devices: Vec<Device>,
    /// Hardware that can be partitioned in several ways.
    pub partitionable: Vec<Partitionable>,
    /// The nodes that can use a cluster-wide pool. `None` means all nodes. A node-local pool must have `None`.
    pub node_selector: Option<NodeSelector>,
    /// The name of the pool's first slice. Further slices add `-00001` and so on. By default, slices are named
    /// `00000-<driver>-<pool>`.
    ///
    /// The API server lets only one writer create a name. So a name that stands for a resource keeps two writers
    /// from putting that resource into two pools.
    pub slice_name: Option<String>,
}

/// Overlapping devices. The scheduler allocates only as many of them as their shared counters allow.
#[derive(Clone, Debug, PartialEq)]
pub struct Partitionable {
    /// The counters that the devices share.
    pub counters: CounterSet,
    /// The devices. They must consume from no other counter set.
    pub devices: Vec<Device>,
    /// The devices to publish instead if the API server drops counters. The scheduler can't keep these apart.
    pub without_counters: Vec<Device>,
}

impl Pool {
    /// A pool of independent devices.
    pub fn new(devices: Vec<Device>) -> Self {
        Self { devices, ..Self::default() }
    }

    /// Sets the field `node_selector`.
    #[must_use]
    pub fn with_node_selector(self, selector: NodeSelector) -> Self {
        Self { node_selector: Some(selector), ..self }
    }

    /// Sets the field `slice_name`.
    #[must_use]
    pub fn with_slice_name(self, name: impl Into<String>) -> Self {
        Self { slice_name: Some(name.into()), ..self }
    }

    /// Every device that may be published.
    pub fn all_devices(&self) -> impl Iterator<Item = &Device> {
        let parts =
            self.partitionable.iter().flat_map(|group| group.devices.iter().chain(&group.without_counters));
        self.devices.iter().chain(parts)
    }

    /// Keeps the devices for which `keep` is true. `keep` may also modify them.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Device) -> bool) {
        let groups =
            self.partitionable.iter_mut().flat_map(|group| [&mut group.devices, &mut group.without_counters]);
        groups.chain([&mut self.devices]).for_each(|devices| devices.retain_mut(&mut keep));
    }
}
