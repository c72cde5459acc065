//! Reports grants, and opens of unclaimed devices, to the operator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use device_cgroup::{CgroupId, Level, Violation};
use kubelet_plugin::Events;

use super::cgroups;
use super::guards::Guarded;
use super::pods::Pod;
use crate::metrics::Metrics;

/// How long a pod's name is remembered. A pod that is denied a device often ends before its violation is read.
const NAME_LIFE: Duration = Duration::from_secs(60);

pub struct Report {
    metrics: Arc<Metrics>,
    events: Events,
    /// Each pod's namespace and name by its cgroup, and when it was last seen.
    names: BTreeMap<CgroupId, (String, String, Instant)>,
    levels: BTreeMap<CgroupId, Level>,
}

impl Report {
    pub fn new(metrics: Arc<Metrics>, events: Events) -> Self {
        Self { metrics, events, names: BTreeMap::new(), levels: BTreeMap::new() }
    }

    pub fn note_pods<'a>(&mut self, pods: impl Iterator<Item = (CgroupId, &'a Pod)>) {
        self.names
            .extend(pods.map(|(id, pod)| (id, (pod.namespace.clone(), pod.name.clone(), Instant::now()))));
        self.names.retain(|_, (.., seen)| seen.elapsed() < NAME_LIFE);
    }

    /// Logs new grants and changed exemptions. Most grants are made by the hook, which has no log of its own.
    pub fn note_levels(&mut self, levels: BTreeMap<CgroupId, Level>, guarded: &Guarded) {
        for (id, now) in &levels {
            let before = self.levels.remove(id).unwrap_or_default();
            let path = now.cgroup.as_ref().map(|cgroup| cgroup.path());
            let (level, cgroup) =
                (path.map_or("gone", cgroups::level_of), path.map(|path| path.display().to_string()));
            for device in now.devices.difference(&before.devices) {
                tracing::debug!(level, device = guarded.name_of(*device), cgroup, "granted");
            }
            if now.exempt != before.exempt {
                tracing::debug!(level, exempt = now.exempt, cgroup, "exemption changed");
            }
        }
        self.levels = levels;
    }

    /// Counts a violation, and raises an Event for the first one of each pod, device and verdict.
    pub fn violation(&self, violation: &Violation, guarded: &Guarded) {
        let Violation { lineage, device, denied, .. } = violation;
        // Ignore an open that came just before the pod's exemption or grant: the pod has done nothing wrong.
        let allows = |level: &Level| level.exempt || level.devices.contains(device);
        if !denied && lineage.iter().filter_map(|id| self.levels.get(id)).any(allows) {
            return;
        }
        let known = lineage.iter().find_map(|id| self.names.get(id));
        let (namespace, pod) = known.map_or(("", ""), |(namespace, name, _)| (namespace, name));
        let device = guarded.name_of(*device);
        if !self.metrics.unclaimed_opens.count(namespace, pod, &device, *denied, Instant::now()) {
            return;
        }
        let who = known.map_or("a pod that is gone".into(), |_| format!("pod {namespace}/{pod}"));
        let (reason, verb) = if *denied {
            ("UnclaimedDeviceDenied", "was denied")
        } else {
            ("UnclaimedDeviceOpened", "opened")
        };
        let message = format!(
            "{who} {verb} {device}, which its container has not claimed; if it needs that, give it a claim or \
             exempt its namespace"
        );
        self.events.warn(reason, &message);
    }
}
