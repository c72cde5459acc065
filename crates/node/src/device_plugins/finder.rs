//! Finds device plugins, including one that is starting or restarting. A device plugin's GPUs are remembered in
//! `device-plugin.json`, which survives a reboot.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use driver_volume::Stamp;
use model::overrides::NodeOverrides;
use store::{DevicePluginGpus, Store, StoredFile};
use tokio::sync::watch;

use super::device_id::DeviceId;
use super::found::{Conflict, DevicePlugins, parse_all};
use crate::host::Host;
use crate::host::pod_logs::{LoggedPod, POD_LOGS, pods_in};

/// The kubelet keeps the device plugins' sockets here even if it has a different root directory.
const SOCKETS: &str = "/var/lib/kubelet/device-plugins";
/// The namespaces in which NVIDIA's manifests put the device plugin. In other namespaces, a tenant could give any pod
/// its name.
const USUAL_NAMESPACES: [&str; 4] =
    ["kube-system", "gpu-operator", "nvidia-gpu-operator", "nvidia-device-plugin"];
/// These words identify pods that are named after the device plugin but are something else.
const COMPANIONS: [&str; 4] = ["validator", "feature-discovery", "mps-control", "sandbox"];

/// How long a search result is cached. A waiting prepare asks 20 times a second, and a search may read a file of every
/// process.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub struct DevicePluginFinder {
    node: Host,
    memory: StoredFile<DevicePluginGpus>,
    overrides: watch::Receiver<Option<NodeOverrides>>,
    /// Since when the device plugin's socket and pod have both been missing while the NVIDIA driver was working.
    away_since: Mutex<Option<Instant>>,
    latest: Mutex<Option<(Instant, Stamp, DevicePlugins)>>,
}

impl DevicePluginFinder {
    pub fn new(node: &Host, store: &Store, overrides: watch::Receiver<Option<NodeOverrides>>) -> Self {
        let memory = store.device_plugin.clone();
        Self { node: node.clone(), memory, overrides, away_since: Mutex::default(), latest: Mutex::default() }
    }

    /// Returns a stamp that goes stale when a device plugin starts, which creates a pod log directory, a socket and
    /// then a checkpoint.
    pub fn stamp(&self) -> Stamp {
        let mut stamp = Stamp::default();
        [SOCKETS, POD_LOGS].iter().for_each(|path| stamp.add(self.node.resolve_on_host(path.as_ref())));
        stamp
    }

    pub fn find(&self) -> DevicePlugins {
        self.fresh().unwrap_or_else(|| self.search())
    }

    /// Returns the result of the last search if that still holds, which takes only two `stat`s.
    pub fn fresh(&self) -> Option<DevicePlugins> {
        let (at, stamp, found) = self.latest.lock().unwrap_or_else(PoisonError::into_inner).clone()?;
        (at.elapsed() < FRESH_FOR && stamp.is_current()).then_some(found)
    }

    /// Returns the result of the last search, without any I/O.
    pub fn latest(&self) -> Option<DevicePlugins> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|(.., found)| found.clone())
    }

    fn search(&self) -> DevicePlugins {
        let (at, stamp, kernel) = (Instant::now(), self.stamp(), self.node.kernel());
        let (sockets, proc) =
            (self.node.resolve_on_host(SOCKETS.as_ref()), self.node.through_host_root("/proc".as_ref()));
        let found = match DevicePlugins::find(&sockets, &proc, &kernel) {
            Ok(found) => DevicePlugins { expected: self.expected(&found), ..found },
            Err(cause) => {
                let cause = format!("the kubelet's device-plugins directory can't be listed: {cause}");
                let expected = Some((Conflict::Unknown(cause), parse_all(&[""; 0], &kernel)));
                DevicePlugins { expected, ..Default::default() }
            }
        };
        *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some((at, stamp, found.clone()));
        found
    }

    /// The GPUs that are left to a device plugin although no live socket advertises them, and the reason.
    fn expected(&self, found: &DevicePlugins) -> Option<(Conflict, BTreeSet<DeviceId>)> {
        let known = self.known_ids(found);
        let mut ids = parse_all(&Vec::from_iter(known.iter().flatten()), &self.node.kernel());
        if !found.advertised.is_empty() {
            // A device plugin has a socket for each resource, and the sockets come and go one by one.
            ids.retain(|id| found.advertised.values().all(|advertised| !advertised.contains(id)));
            let is_missing = known.is_some_and(|known| !known.is_empty()) && !ids.is_empty();
            return is_missing.then_some((Conflict::Away, ids));
        }
        let reason = match (self.pod(known.is_some()), &found.checkpoint_error) {
            (Ok(Some(pod)), _) => Conflict::Starting { pod },
            _ if known.is_none() => return None,
            (Err(cause), _) => Conflict::Unknown(format!("{POD_LOGS} can't be listed: {cause}")),
            (_, Some(cause)) => Conflict::Unknown(format!("the kubelet's checkpoint can't be read: {cause}")),
            _ if self.is_disabled_by_label() => return None,
            _ => Conflict::Away,
        };
        Some((reason, ids))
    }

    /// The GPU IDs in the kubelet's checkpoint and in `device-plugin.json`. `None` if no device plugin has been seen.
    fn known_ids(&self, found: &DevicePlugins) -> Option<BTreeSet<String>> {
        let lists = [found.registered.clone().map(BTreeSet::from_iter), self.remembered()];
        lists.iter().any(Option::is_some).then(|| lists.into_iter().flatten().flatten().collect())
    }

    /// Searches, and updates `device-plugin.json`. Only the plugin instance that owns the node calls this. A device
    /// plugin without a socket or a pod is gone for good once a label disables it, or once it has been missing for
    /// `grace` and the kubelet has forgotten it.
    pub fn follow(&self, grace: Duration) -> DevicePlugins {
        let found = self.search();
        let mut away_since = self.away_since.lock().unwrap_or_else(PoisonError::into_inner);
        let is_away = found.expected() == Some(&Conflict::Away);
        *away_since = is_away.then(|| away_since.unwrap_or_else(Instant::now));
        let live = (!found.advertised.is_empty()).then(BTreeSet::new);
        let kept = if live.is_none() && found.expected.is_none() {
            None
        } else if away_since.is_some_and(|since| since.elapsed() >= grace) {
            found.registered.clone().map(BTreeSet::from_iter).or(live)
        } else {
            self.known_ids(&found).or(live)
        };
        if kept == self.remembered() {
            return found;
        }
        let stored =
            kept.map_or_else(|| self.memory.remove(), |ids| self.memory.write(&DevicePluginGpus { ids }));
        stored.unwrap_or_else(|cause| tracing::warn!("{cause}"));
        self.search()
    }

    /// Restarts the grace period. A device plugin also waits for the NVIDIA driver, so time without one does not count.
    pub fn note_no_driver(&self) {
        *self.away_since.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn is_disabled_by_label(&self) -> bool {
        self.overrides.borrow().as_ref().is_some_and(|overrides| overrides.bars_device_plugin)
    }

    /// The IDs in `device-plugin.json`. An unreadable file gives an empty set, which means any GPU.
    fn remembered(&self) -> Option<BTreeSet<String>> {
        self.memory.read().unwrap_or(Some(DevicePluginGpus::default())).map(|gpus| gpus.ids)
    }

    /// The namespace and name of a pod that looks like NVIDIA's device plugin.
    fn pod(&self, was_seen: bool) -> io::Result<Option<String>> {
        let is_it = |pod: &LoggedPod| {
            pod.name.contains("nvidia")
                && pod.name.contains("device-plugin")
                && !COMPANIONS.iter().any(|companion| pod.name.contains(companion))
                && (was_seen || USUAL_NAMESPACES.contains(&pod.namespace.as_str()))
        };
        let pods = pods_in(&self.node.resolve_on_host(POD_LOGS.as_ref()))?;
        Ok(pods.into_iter().filter(is_it).map(|pod| format!("{}/{}", pod.namespace, pod.name)).min())
    }
}
