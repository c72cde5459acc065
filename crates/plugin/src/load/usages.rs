//! Decides when a claim's memory and idle time are worth a write of its status.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use model::usage::{self, DeviceUsage};
use prepare::StatusWriter;
use store::Store;

use super::attribution::Measured;

/// A change of memory counts if it is more than this part of the last figure.
const MEMORY_STEP: u64 = 10;

pub struct Usages {
    statuses: Arc<StatusWriter>,
    /// How long a device must have done no work to be called idle.
    idle_time: Duration,
    reported: usage::Usages,
    /// When each claim's usage last changed.
    changed_at: HashMap<String, Instant>,
    /// The claims whose change is not stored yet.
    unsaved: BTreeSet<String>,
}

impl Usages {
    pub fn new(store: &Store, statuses: Arc<StatusWriter>, idle_time: Duration) -> Self {
        let reported = store.usages.read().ok().flatten().unwrap_or_default();
        Self { statuses, idle_time, reported, changed_at: HashMap::new(), unsaved: BTreeSet::new() }
    }

    /// A claim gets one write per idle time for its memory, and one whenever a device becomes idle or stops being so.
    pub fn note(&mut self, claim: &str, device: &Measured<'_>, memory_bytes: u64, idle: Option<Duration>) {
        let last =
            self.reported.claims.get(claim).and_then(|own| own.get(device.uuid)).cloned().unwrap_or_default();
        let began = |idle| Timestamp::now().checked_sub(idle).ok().map(Time);
        let idle_since = (last.idle_since.clone().filter(|_| device.is_working == Some(false)))
            .or_else(|| idle.filter(|idle| *idle >= self.idle_time).and_then(began));
        let memory_mib = memory_bytes >> 20;
        let has_moved = memory_mib.abs_diff(last.memory_mib) > last.memory_mib / MEMORY_STEP;
        let may_write = self.unsaved.contains(claim)
            || self.changed_at.get(claim).is_none_or(|at| at.elapsed() >= self.idle_time);
        if idle_since != last.idle_since || has_moved && may_write {
            let own = self.reported.claims.entry(claim.into()).or_default();
            own.insert(device.uuid.into(), DeviceUsage { memory_mib, idle_since });
            self.changed_at.insert(claim.into(), Instant::now());
            self.unsaved.insert(claim.into());
        }
    }

    /// Stores the changes, and has the statuses written. After a failure, the next call tries again.
    pub fn save(&mut self, store: &Store) {
        if self.unsaved.is_empty() {
            return;
        }
        self.reported.claims.retain(|claim, _| store.claims.has(claim));
        self.changed_at.retain(|claim, _| self.reported.claims.contains_key(claim));
        match store.usages.write(&self.reported) {
            Ok(()) => self.statuses.add(std::mem::take(&mut self.unsaved)),
            Err(cause) => tracing::debug!("the claims' statuses lack their latest usage: {cause}"),
        }
    }
}
