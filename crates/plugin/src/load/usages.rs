//! Decides when a claim's memory and idle time are worth a write of its status.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use prepare::{DeviceUsage, StatusWriter};

/// A change of memory counts if it is more than this part of the last figure.
const MEMORY_STEP: u64 = 10;

pub struct Usages {
    statuses: Arc<StatusWriter>,
    /// How long a device must have done no work to be called idle.
    idle_time: Duration,
    /// By the claim's UID and the device's UUID.
    reported: HashMap<(String, String), (DeviceUsage, Instant)>,
}

impl Usages {
    pub fn new(statuses: Arc<StatusWriter>, idle_time: Duration) -> Self {
        Self { statuses, idle_time, reported: HashMap::new() }
    }

    /// A claim gets one write per idle time for its memory, and one whenever it becomes idle or stops being so.
    pub fn note(&mut self, claim: &str, device: &str, memory_bytes: u64, idle: Option<Duration>) {
        let key = (claim.to_owned(), device.to_owned());
        let (last, at) = self.reported.get(&key).cloned().unzip();
        let (last, memory_mib) = (last.unwrap_or_default(), memory_bytes >> 20);
        let idle_since = idle.filter(|idle| *idle >= self.idle_time).map(|idle| {
            last.idle_since.unwrap_or_else(|| Timestamp::now().saturating_sub(idle).unwrap_or(Timestamp::MIN))
        });
        let has_moved = memory_mib.abs_diff(last.memory_mib) > last.memory_mib / MEMORY_STEP;
        if idle_since != last.idle_since || has_moved && at.is_none_or(|at| at.elapsed() >= self.idle_time) {
            let usage = DeviceUsage { memory_mib, idle_since };
            self.statuses.set_usage(claim, device, usage.clone());
            self.reported.insert(key, (usage, Instant::now()));
        }
    }

    pub fn retain_claims(&mut self, is_prepared: impl Fn(&str) -> bool) {
        self.reported.retain(|(claim, _), _| is_prepared(claim));
        self.statuses.retain_usages(is_prepared);
    }
}
