//! NVIDIA's device plugin and the Go driver, which would hand out the same GPUs as this driver.
//!
//! A live socket says that a device plugin runs, and the kubelet's checkpoint what it offers and what pods
//! have of it. The checkpoint outlives both, so it never counts alone.

mod checkpoint;
mod device_id;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use driver_volume::Stamp;
use nvidia::{Gpu, Kernel};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use self::checkpoint::Checkpoint;
use self::device_id::DeviceId;
use crate::cli::NodeOptions;
use crate::host::{pod_of, processes};

/// A kubelet with another root directory keeps its device plugins here all the same.
const DEVICE_PLUGIN_ROOT: &str = "/var/lib/kubelet";
const DIRECTORY: &str = "device-plugins";
const KUBELET_SOCKET: &str = "kubelet.sock";

/// What device plugins have of the node's GPUs at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DevicePlugins {
    /// By the name of the live socket.
    offered: BTreeMap<String, BTreeSet<DeviceId>>,
    /// By the UID of the running pod.
    held: BTreeMap<String, BTreeSet<DeviceId>>,
    /// Why the checkpoint can't be read. A live plugin then has all GPUs, and no pod is known.
    pub checkpoint_error: Option<String>,
}

/// Why a GPU is not this driver's to hand out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rivalry {
    #[error("the device plugin at {socket} hands it out")]
    Offered { socket: String },
    #[error("the pod with UID {pod} has it from a device plugin")]
    Held { pod: String },
}

impl DevicePlugins {
    /// Those of the host that `node` describes.
    pub fn on(node: &NodeOptions) -> io::Result<Self> {
        let kubelet_root = node.resolve_on_host(DEVICE_PLUGIN_ROOT.as_ref());
        Self::find(&kubelet_root, &node.through_host_root("/proc".as_ref()), &node.kernel())
    }

    /// Goes stale when a device plugin starts: that makes a socket, and then the kubelet writes its checkpoint.
    pub fn stamp(node: &NodeOptions) -> Stamp {
        let mut stamp = Stamp::default();
        stamp.add(node.resolve_on_host(DEVICE_PLUGIN_ROOT.as_ref()).join(DIRECTORY));
        stamp
    }

    /// Both paths are as this process sees them. It never waits for a plugin or touches a GPU, and reads
    /// `host_proc` only if the checkpoint lists a pod with a GPU. Fails if the sockets can't be listed.
    pub fn find(kubelet_root: &Path, host_proc: &Path, kernel: &Kernel) -> io::Result<Self> {
        let directory = kubelet_root.join(DIRECTORY);
        let sockets = live_sockets(&directory)?;
        let (checkpoint, checkpoint_error) = match Checkpoint::read(&directory) {
            Ok(checkpoint) => (checkpoint, None),
            Err(error) => {
                (Checkpoint::default(), (error.kind() != ErrorKind::NotFound).then(|| error.to_string()))
            }
        };
        let by_index = kernel.bound_addresses();
        let parse = |ids: Vec<&str>| -> BTreeSet<_> {
            let known = ids.iter().map(|id| DeviceId::parse(id, &by_index));
            known.chain(ids.is_empty().then_some(DeviceId::Unknown)).collect()
        };
        let offered = offers(&sockets, &checkpoint).into_iter();
        let held = still_running(checkpoint.held(), host_proc).into_iter();
        Ok(Self {
            offered: offered.map(|(socket, ids)| (socket.into(), parse(ids))).collect(),
            held: held.map(|(pod, ids)| (pod.into(), parse(ids))).collect(),
            checkpoint_error,
        })
    }

    /// The sockets of the plugins that hand out NVIDIA GPUs now.
    pub fn live(&self) -> impl Iterator<Item = &str> {
        self.offered.keys().map(String::as_str)
    }

    /// The UIDs of the running pods that have a GPU from a plugin, which may have gone.
    pub fn pods(&self) -> impl Iterator<Item = &str> {
        self.held.keys().map(String::as_str)
    }

    /// `None` if no part of this GPU is a device plugin's.
    pub fn rivalry(&self, gpu: &Gpu) -> Option<Rivalry> {
        let user = |users: &BTreeMap<String, BTreeSet<DeviceId>>| {
            users.iter().find(|(_, ids)| ids.iter().any(|id| id.may_be_on(gpu))).map(|(name, _)| name.clone())
        };
        let offered = user(&self.offered).map(|socket| Rivalry::Offered { socket });
        offered.or_else(|| user(&self.held).map(|pod| Rivalry::Held { pod }))
    }
}

/// Each NVIDIA plugin's socket, and the IDs that the kubelet has from it.
fn offers<'a>(sockets: &'a [String], checkpoint: &'a Checkpoint) -> Vec<(&'a str, Vec<&'a str>)> {
    let sockets = sockets.iter().map(String::as_str);
    let named = sockets.clone().filter(|socket| socket.starts_with("nvidia"));
    // NVIDIA's is `nvidia-<resource>.sock`, and GKE's `nvidiaGPU-<time>.sock`.
    let resource = |socket: &'a str| socket.strip_prefix("nvidia-")?.strip_suffix(".sock");
    let named: Vec<_> =
        named.map(|socket| (socket, checkpoint.registered(resource(socket).unwrap_or("gpu")))).collect();
    // The checkpoint does not say whose the GPUs are, so any other plugin may be the one.
    let gpus = checkpoint.registered_gpus();
    if named.is_empty() && !gpus.is_empty() {
        return sockets.map(|socket| (socket, gpus.clone())).collect();
    }
    named
}

/// The kubelet forgets a pod's devices only at its next allocation. If in doubt, a pod runs.
fn still_running<'a, T>(mut pods: BTreeMap<&'a str, T>, host_proc: &Path) -> BTreeMap<&'a str, T> {
    if !pods.is_empty()
        && let Ok(processes) = processes(host_proc)
    {
        let running: BTreeSet<_> = processes.filter_map(|(_, process)| pod_of(&process)).collect();
        pods.retain(|pod, _| running.contains(*pod));
    }
    pods
}

/// The Go driver's socket in the directory that it shares with this driver, while it serves there.
pub fn go_driver(plugin_directory: &Path) -> io::Result<Option<PathBuf>> {
    let is_its_own = |name: &String| ["dra.sock", "plugin.sock"].contains(&name.as_str());
    Ok(live_sockets(plugin_directory)?.into_iter().find(is_its_own).map(|name| plugin_directory.join(name)))
}

/// The names of a directory's sockets at which a plugin may be listening, sorted.
pub fn live_sockets(directory: &Path) -> io::Result<Vec<String>> {
    let entries = match std::fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let is_socket = |entry: &std::fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_socket());
    let names = entries.flatten().filter(is_socket).filter_map(|entry| entry.file_name().into_string().ok());
    let mut live: Vec<_> =
        names.filter(|name| name != KUBELET_SOCKET && may_be_listening(&directory.join(name))).collect();
    live.sort();
    Ok(live)
}

/// An ordinary connect would wait for good at a stopped process whose backlog is full.
fn may_be_listening(path: &Path) -> bool {
    let connect = || {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(socket, &SocketAddrUnix::new(path)?)
    };
    !matches!(connect(), Err(Errno::CONNREFUSED | Errno::NOENT))
}
