//! The published pools, with what the claims have taken from them.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::ResourceSlice;

use super::claims::{Claims, Holder};
use super::counters::{Counters, subtract};
use super::device::{Compactor, Device, Usage};

/// Other drivers' pools are here too, because a claim may wait for one of their devices.
pub struct Cluster {
    /// By driver and name.
    pub pools: BTreeMap<[String; 2], Pool>,
}

#[derive(Default)]
pub struct Pool {
    /// `None` if the pool's devices serve several nodes.
    pub node: Option<String>,
    pub devices: Vec<Device>,
    pub counter_sets: BTreeMap<String, CounterSet>,
    /// Nonzero while the driver is still writing the pool's slices.
    pub missing_slices: i64,
    generation: i64,
}

pub struct CounterSet {
    pub total: Counters,
    pub left: Counters,
}

pub struct Collector<'a> {
    claims: &'a Claims,
    compactor: Compactor<'a>,
    pools: BTreeMap<[String; 2], Pool>,
}

impl<'a> Collector<'a> {
    pub fn new(claims: &'a Claims) -> Self {
        let compactor = Compactor::keeping(claims.selected_names(), claims.constrained_names());
        Self { claims, compactor, pools: BTreeMap::new() }
    }

    /// Only a pool's newest generation counts, in whatever order its slices come.
    pub fn add(&mut self, ResourceSlice { spec, .. }: ResourceSlice) {
        let generation = spec.pool.generation;
        let empty = || Pool {
            node: spec.node_name.clone(),
            missing_slices: spec.pool.resource_slice_count,
            generation,
            ..Pool::default()
        };
        let pool = self.pools.entry([spec.driver.clone(), spec.pool.name.clone()]).or_insert_with(empty);
        if generation < pool.generation {
            return;
        } else if generation > pool.generation {
            *pool = empty();
        }
        pool.missing_slices = pool.missing_slices.saturating_sub(1);
        let real = spec.devices.into_iter().flatten().filter(|it| !kubelet_plugin::is_placeholder(it));
        pool.devices.extend(real.map(|it| self.compactor.compact(&spec.driver, it)));
        pool.devices.shrink_to_fit();
        for set in spec.shared_counters.into_iter().flatten() {
            let total = Counters::of(set.counters);
            pool.counter_sets.insert(set.name, CounterSet { left: total.clone(), total });
        }
    }

    pub fn finish(mut self) -> Cluster {
        for ([driver, pool, device], holders) in &self.claims.holders {
            if let Some(pool) = self.pools.get_mut(&[driver.clone(), pool.clone()]) {
                holders
                    .iter()
                    .filter(|holder| !holder.admin_access)
                    .for_each(|holder| pool.take(device, holder));
            }
        }
        Cluster { pools: self.pools }
    }
}

impl Pool {
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| *device.name == *name)
    }

    /// Whether the counters allow one more use of a device. A shared device consumes its counters only once.
    pub fn has_counters_for(&self, device: &Device) -> bool {
        let is_left =
            |set: &str, needed| self.counter_sets.get(set).is_some_and(|set| set.left.covers(needed));
        device.usage != Usage::Unused || device.consumes.iter().all(|(set, needed)| is_left(set, needed))
    }

    fn take(&mut self, name: &str, holder: &Holder) {
        let Some(device) = self.devices.iter_mut().find(|device| *device.name == *name) else { return };
        for (set, taken) in device.consumes.iter().filter(|_| device.usage == Usage::Unused) {
            if let Some(set) = self.counter_sets.get_mut(&**set) {
                set.left.take(taken);
            }
        }
        device.usage = match &mut device.shares {
            Some(shares) if holder.share_id.is_some() && device.usage != Usage::Exclusive => {
                subtract(&mut shares.left, &holder.consumed_capacity);
                Usage::Shared
            }
            _ => Usage::Exclusive,
        };
    }
}
