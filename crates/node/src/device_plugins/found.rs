//! What one search for device plugins has found.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::Path;

use nvidia::Kernel;

use super::checkpoint::Checkpoint;
use super::device_id::{DeviceId, GpuIds};
use crate::host::pods_of_processes;
use crate::host::sockets::live_sockets;

/// The node's GPUs that device plugins control at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DevicePlugins {
    /// The advertised devices, by the name of the live socket.
    pub(super) advertised: BTreeMap<String, BTreeSet<DeviceId>>,
    /// The allocated devices, by the UID of the running pod.
    pub(super) held: BTreeMap<String, BTreeSet<DeviceId>>,
    /// The GPUs of a device plugin that is not live, and why they are still left to it.
    pub(super) expected: Option<(Conflict, BTreeSet<DeviceId>)>,
    /// The GPU IDs that are registered with the kubelet, possibly none. `None` if the kubelet knows no GPU resource.
    pub(super) registered: Option<Vec<String>>,
    /// Why the checkpoint can't be read. A live plugin is then assumed to have all GPUs, and no pods are known.
    pub checkpoint_error: Option<String>,
}

/// Why this driver must leave a GPU to a device plugin.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("the device plugin at {socket} hands it out")]
    Advertised { socket: String },
    #[error("the pod with UID {pod} has it from a device plugin")]
    Held { pod: String },
    #[error("the device plugin's pod {pod} is on this node, and may hand it out at any moment")]
    Starting { pod: String },
    #[error("a device plugin had it, and may only be restarting")]
    Away,
    #[error("a device plugin may have it, since {0}")]
    Unknown(String),
}

impl DevicePlugins {
    /// Reads the sockets and the checkpoint in `directory`. Both paths are as this process sees them. This never waits
    /// for a plugin or touches a GPU, and reads `host_proc` only if the checkpoint lists a pod with a GPU. Fails if the
    /// sockets can't be listed.
    pub(super) fn find(directory: &Path, host_proc: &Path, kernel: &Kernel) -> io::Result<Self> {
        let sockets = live_sockets(directory)?;
        let (checkpoint, checkpoint_error) = match Checkpoint::read(directory) {
            Ok(checkpoint) => (checkpoint, None),
            Err(error) => {
                (Checkpoint::default(), (error.kind() != ErrorKind::NotFound).then(|| error.to_string()))
            }
        };
        let advertised = advertised_ids(&sockets, &checkpoint).into_iter();
        let held = still_running(checkpoint.held(), host_proc).into_iter();
        let registered = checkpoint.registered_gpus().into_iter().map(String::from);
        Ok(Self {
            advertised: advertised.map(|(socket, ids)| (socket.into(), parse_all(&ids, kernel))).collect(),
            held: held.map(|(pod, ids)| (pod.into(), parse_all(&ids, kernel))).collect(),
            expected: None,
            registered: checkpoint.knows_gpus().then(|| registered.collect()),
            checkpoint_error,
        })
    }

    /// The sockets of the plugins that hand out NVIDIA GPUs now.
    pub fn live(&self) -> impl Iterator<Item = &str> {
        self.advertised.keys().map(String::as_str)
    }

    /// The UIDs of the running pods that got a GPU from a device plugin, even if that plugin has since gone.
    pub fn pods(&self) -> impl Iterator<Item = &str> {
        self.held.keys().map(String::as_str)
    }

    /// Why GPUs are still left to a device plugin that is not live.
    pub fn expected(&self) -> Option<&Conflict> {
        self.expected.as_ref().map(|(reason, _)| reason)
    }

    /// Whether no device plugin is running or expected, and the kubelet has forgotten their GPU resources.
    pub fn are_gone(&self) -> bool {
        self.advertised.is_empty()
            && self.expected.is_none()
            && self.registered.is_none()
            && self.checkpoint_error.is_none()
    }

    /// Why this GPU must be left to a device plugin. `None` if no device plugin has any part of it.
    pub fn conflict<'a>(&self, gpu: impl Into<GpuIds<'a>>) -> Option<Conflict> {
        let gpu = gpu.into();
        let has_it = |ids: &BTreeSet<DeviceId>| ids.iter().any(|id| id.may_be_on(&gpu));
        let user = |users: &BTreeMap<String, BTreeSet<DeviceId>>| {
            users.iter().find(|(_, ids)| has_it(ids)).map(|(name, _)| name.clone())
        };
        let advertised = user(&self.advertised).map(|socket| Conflict::Advertised { socket });
        let expected =
            self.expected.as_ref().filter(|(_, ids)| has_it(ids)).map(|(reason, _)| reason.clone());
        advertised.or_else(|| user(&self.held).map(|pod| Conflict::Held { pod })).or(expected)
    }
}

/// Parses device IDs. An empty list gives [`DeviceId::Unknown`], which matches any GPU.
pub(super) fn parse_all(ids: &[impl AsRef<str>], kernel: &Kernel) -> BTreeSet<DeviceId> {
    let by_index = kernel.bound_addresses();
    let known = ids.iter().map(|id| DeviceId::parse(id.as_ref(), &by_index));
    known.chain(ids.is_empty().then_some(DeviceId::Unknown)).collect()
}

/// Each NVIDIA device plugin's socket, and the IDs that the plugin has registered with the kubelet.
fn advertised_ids<'a>(sockets: &'a [String], checkpoint: &'a Checkpoint) -> Vec<(&'a str, Vec<&'a str>)> {
    let sockets = sockets.iter().map(String::as_str);
    let named = sockets.clone().filter(|socket| socket.starts_with("nvidia"));
    // NVIDIA's socket is named `nvidia-<resource>.sock`, and GKE's `nvidiaGPU-<time>.sock`.
    let resource = |socket: &'a str| socket.strip_prefix("nvidia-")?.strip_suffix(".sock");
    let named: Vec<_> =
        named.map(|socket| (socket, checkpoint.registered(resource(socket).unwrap_or("gpu")))).collect();
    // The checkpoint does not say which plugin registered the GPUs, so without an NVIDIA socket it may be any plugin.
    let gpus = checkpoint.registered_gpus();
    if named.is_empty() && !gpus.is_empty() {
        return sockets.map(|socket| (socket, gpus.clone())).collect();
    }
    named
}

/// Keeps only the pods that still run, since the kubelet forgets a pod's devices only at its next allocation. If
/// processes can't be listed, every pod counts as running.
fn still_running<'a, T>(mut pods: BTreeMap<&'a str, T>, host_proc: &Path) -> BTreeMap<&'a str, T> {
    if !pods.is_empty()
        && let Ok(running) = pods_of_processes(host_proc)
    {
        pods.retain(|pod, _| running.contains_key(*pod));
    }
    pods
}
