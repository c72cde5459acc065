//! The published pools, with what the claims have taken from them.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{self, ResourceSlice};

use super::claims::{Claims, Holder};
use super::counters::{Amounts, Counters, subtract};
use super::device::{Compactor, Device, Usage};

/// Other drivers' pools are here too, because a claim may wait for one of their devices.
#[derive(Default)]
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
        let real = spec.devices.into_iter().flatten().filter(|it| !is_placeholder(it));
        pool.devices.extend(real.map(|it| self.compactor.compact(&spec.driver, it)));
        pool.devices.shrink_to_fit();
        for set in spec.shared_counters.into_iter().flatten() {
            let total = Counters::of(set.counters);
            pool.counter_sets.insert(set.name, CounterSet { left: total.clone(), total });
        }
    }

    pub fn finish(mut self) -> Cluster {
        let mut take = |[driver, pool, device]: [&String; 3], share: Option<&Amounts>, is_idle| {
            self.pools
                .entry([driver.clone(), pool.clone()])
                .and_modify(|pool| pool.take(device, share, is_idle));
        };
        for (device, holders) in &self.claims.holders {
            // The usage has a tenant's own shares too, and may lag behind a new claim.
            let counts = |holder: &&Holder| {
                !holder.admin_access && (self.claims.usage.is_none() || holder.share_id.is_none())
            };
            for holder in holders.iter().filter(counts) {
                let share = holder.share_id.as_ref().map(|_| &holder.consumed_capacity);
                take(device.each_ref(), share, holder.idle_since.is_some());
            }
        }
        for (driver, pools) in self.claims.usage.iter().flat_map(|usage| &usage.drivers) {
            for (pool, devices) in pools {
                devices
                    .iter()
                    .for_each(|(device, share)| take([driver, pool, device], share.as_ref(), false));
            }
        }
        Cluster { pools: self.pools }
    }
}

/// On Kubernetes 1.34, a pool with shares begins with devices that can't be allocated.
fn is_placeholder(device: &v1::Device) -> bool {
    device.attributes.as_ref().and_then(|attributes| attributes.get("type")?.string.as_deref())
        == Some("placeholder")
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

    /// `share` is `None` for a claim that has all of the device.
    fn take(&mut self, name: &str, share: Option<&Amounts>, is_idle: bool) {
        let Some(device) = self.devices.iter_mut().find(|device| *device.name == *name) else { return };
        for (set, taken) in device.consumes.iter().filter(|_| device.usage == Usage::Unused) {
            if let Some(set) = self.counter_sets.get_mut(&**set) {
                set.left.take(taken);
            }
        }
        device.is_working |= !is_idle;
        device.usage = match device.shares.as_mut().zip(share) {
            Some((shares, share)) if device.usage != Usage::Exclusive => {
                subtract(&mut shares.left, share);
                Usage::Shared
            }
            _ => Usage::Exclusive,
        };
    }
}
