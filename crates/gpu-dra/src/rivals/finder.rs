//! Finds device plugins, also one that is starting or restarting. Its GPUs are kept in `device-plugin.json`,
//! which outlasts a reboot.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use driver_volume::Stamp;
use tokio::sync::watch;

use super::{DevicePlugins, Rivalry, parse_all};
use crate::claims::replace;
use crate::cli::NodeOptions;
use crate::wishes::Wishes;

/// A kubelet with another root directory keeps its device plugins here all the same.
const SOCKETS: &str = "/var/lib/kubelet/device-plugins";
/// The kubelet has a directory `<namespace>_<name>_<UID>` here for as long as a pod is on the node.
const POD_LOGS: &str = "/var/log/pods";
/// Where NVIDIA's manifests put it. A tenant could give any name to a pod elsewhere.
const USUAL_NAMESPACES: [&str; 4] =
    ["kube-system", "gpu-operator", "nvidia-gpu-operator", "nvidia-device-plugin"];
/// Pods that are named after it.
const COMPANIONS: [&str; 4] = ["validator", "feature-discovery", "mps-control", "sandbox"];

pub struct Finder {
    node: NodeOptions,
    memory: PathBuf,
    wishes: watch::Receiver<Option<Wishes>>,
    /// Since when neither its socket nor its pod has been seen, while the driver worked.
    away_since: Mutex<Option<Instant>>,
}

impl Finder {
    pub fn new(node: &NodeOptions, plugin_directory: &Path, wishes: watch::Receiver<Option<Wishes>>) -> Self {
        let memory = plugin_directory.join("device-plugin.json");
        Self { node: node.clone(), memory, wishes, away_since: Mutex::default() }
    }

    /// Goes stale when a device plugin starts: that makes a pod's directory, a socket, and then a checkpoint.
    pub fn stamp(&self) -> Stamp {
        let mut stamp = Stamp::default();
        [SOCKETS, POD_LOGS].iter().for_each(|path| stamp.add(self.node.resolve_on_host(path.as_ref())));
        stamp
    }

    pub fn find(&self) -> DevicePlugins {
        let (node, kernel) = (&self.node, self.node.kernel());
        let found = DevicePlugins::find(
            &node.resolve_on_host(SOCKETS.as_ref()),
            &node.through_host_root("/proc".as_ref()),
            &kernel,
        );
        let mut found = match found {
            Ok(found) => found,
            Err(cause) => {
                let expected = Some((Rivalry::Unknown(cause.to_string()), parse_all(&[""; 0], &kernel)));
                return DevicePlugins { expected, ..Default::default() };
            }
        };
        if found.offered.is_empty() && !self.is_barred() {
            let registered = found.registered.clone();
            let ids =
                registered.clone().filter(|ids| !ids.is_empty()).or_else(|| self.remembered()).or(registered);
            let starting = self.pod(ids.is_some()).map(|pod| Rivalry::Starting { pod });
            let reason = starting.or(ids.as_ref().map(|_| Rivalry::Away));
            found.expected = reason.map(|reason| (reason, parse_all(&ids.unwrap_or_default(), &kernel)));
        }
        found
    }

    /// The same for the owner, which keeps the file. A plugin is gone for good once a label bars it, or when its
    /// pod has been away for `grace` and the kubelet has forgotten it.
    pub fn follow(&self, grace: Duration) -> DevicePlugins {
        let found = self.find();
        let mut away_since = self.away_since.lock().unwrap_or_else(PoisonError::into_inner);
        let is_away = found.expected() == Some(&Rivalry::Away);
        *away_since = is_away.then(|| away_since.unwrap_or_else(Instant::now));
        let is_forgotten = found.registered.is_none() && found.checkpoint_error.is_none();
        let has_stayed_away = is_forgotten && away_since.is_some_and(|since| since.elapsed() >= grace);
        if found.offered.is_empty() && (self.is_barred() || has_stayed_away) {
            return if fs::remove_file(&self.memory).is_ok() { self.find() } else { found };
        }
        if !found.offered.is_empty() || found.registered.is_some() {
            let (ids, earlier) = (found.registered.clone().unwrap_or_default(), self.remembered());
            if earlier.is_none_or(|earlier| !ids.is_empty() && earlier != ids) {
                let write = || replace(&self.memory, &serde_json::to_vec(&ids)?, true);
                write().unwrap_or_else(|cause| {
                    tracing::warn!("cannot write {}: {cause}", self.memory.display())
                });
            }
        }
        found
    }

    /// A device plugin waits for the driver too, so the time without one does not count.
    pub fn note_no_driver(&self) {
        *self.away_since.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn is_barred(&self) -> bool {
        self.wishes.borrow().as_ref().is_some_and(|wishes| wishes.bars_device_plugin)
    }

    /// A file that can't be read names no ID, and so any GPU.
    fn remembered(&self) -> Option<Vec<String>> {
        match fs::read(&self.memory) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            bytes => {
                Some(bytes.ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
            }
        }
    }

    /// The namespace and name of a pod that looks like NVIDIA's device plugin.
    fn pod(&self, was_seen: bool) -> Option<String> {
        let is_it = |directory: fs::DirEntry| {
            let directory = directory.file_name().into_string().ok()?;
            let (namespace, name) = directory.rsplit_once('_')?.0.split_once('_')?;
            let is_named_so = name.contains("nvidia")
                && name.contains("device-plugin")
                && !COMPANIONS.iter().any(|companion| name.contains(companion));
            (is_named_so && (was_seen || USUAL_NAMESPACES.contains(&namespace)))
                .then(|| format!("{namespace}/{name}"))
        };
        fs::read_dir(self.node.resolve_on_host(POD_LOGS.as_ref())).ok()?.flatten().filter_map(is_it).min()
    }
}
