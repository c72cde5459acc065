//! Names the host's processes for Events, and finds those that have a GPU open.

use std::fmt;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use nvidia::Gpu;
use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags, statx};

use crate::containers::Containers;
use crate::device_nodes::DeviceNode;
use crate::host::pod_logs::pods_in;
use crate::host::{pod_of, processes};
use crate::snapshot::NodeSnapshot;

/// The name of a process that was started as `/proc/self/exe`, as the plugin's workers are.
pub const WORKER: &str = "exe";
pub const PERSISTENCED: &str = "nvidia-persiste";

pub struct Process {
    pub id: u32,
    /// The first 15 bytes of its program's name. The process can choose this itself.
    pub name: String,
    /// The UID of its pod.
    pub pod: Option<String>,
    /// The namespace and the name of that pod, if the kubelet still has its logs.
    pub pod_name: Option<(String, String)>,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} ({:?}) ", self.id, self.name)?;
        match (&self.pod_name, &self.pod) {
            (Some((namespace, name)), _) => write!(f, "in pod {namespace}/{name}"),
            (None, Some(uid)) => write!(f, "in the pod with UID {uid}"),
            (None, None) => f.write_str("on the host"),
        }
    }
}

impl Process {
    pub fn of(containers: &Containers, id: u32) -> Self {
        let directory = containers.proc.join(id.to_string());
        let name = fs::read_to_string(directory.join("comm")).unwrap_or_default().trim_end().into();
        let pod = pod_of(&directory);
        let logged =
            |uid: &String| pods_in(&containers.pod_logs).ok()?.into_iter().find(|pod| pod.uid == *uid);
        let pod_name = pod.as_ref().and_then(logged).map(|pod| (pod.namespace, pod.name));
        Self { id, name, pod, pod_name }
    }
}

/// The processes that have one of these GPUs open, with or without a context. It fails if any process can't be checked.
pub fn users_of(containers: &Containers, node: &NodeSnapshot, gpus: &[&Gpu]) -> io::Result<Vec<Process>> {
    let nodes = Vec::from_iter(gpus.iter().map(|gpu| node.device_nodes.parent(gpu)));
    users_of_nodes(containers, &node.device_nodes.directory, &nodes)
}

/// Like [`users_of`], for any device nodes. `dev` is the directory in which this process sees them.
pub fn users_of_nodes(containers: &Containers, dev: &Path, nodes: &[DeviceNode]) -> io::Result<Vec<Process>> {
    let files = Vec::from_iter(nodes.iter().flat_map(|own| stat(&dev.join(&own.name))));
    // Each container has its own file for a GPU, at any path, so the numbers tell. A dev root that an unprivileged user
    // has made has plain files instead.
    let is_gpu = |file: Statx| {
        let is_device = FileType::from_raw_mode(file.stx_mode.into()) == FileType::CharacterDevice;
        let numbers = is_device.then_some((file.stx_rdev_major, file.stx_rdev_minor));
        nodes.iter().any(|own| numbers == Some((own.number.major, own.number.minor)))
            || files.iter().any(|own| identity(own) == identity(&file))
    };
    with_open_file(containers, |descriptor| stat(descriptor).is_ok_and(is_gpu))
}

/// The processes that have any device open through a VFIO group. The kernel does not show which device.
pub fn users_of_vfio(containers: &Containers) -> io::Result<Vec<Process>> {
    with_open_file(containers, |descriptor| {
        fs::read_link(descriptor).is_ok_and(|file| file == Path::new("anon_inode:[vfio-device]"))
    })
}

/// The processes that have any of NVIDIA's device nodes open.
pub fn users_of_the_driver(containers: &Containers) -> io::Result<Vec<Process>> {
    with_open_file(containers, |descriptor| {
        fs::read_link(descriptor).is_ok_and(|file| file.to_string_lossy().contains("/dev/nvidia"))
    })
}

fn with_open_file(containers: &Containers, is_wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<Process>> {
    let mut holders = Vec::new();
    for (id, directory) in processes(&containers.proc)? {
        let open = match fs::read_dir(directory.join("fd")) {
            Err(error) if error.kind() == ErrorKind::NotFound || !directory.exists() => continue,
            open => open?,
        };
        let mut open = open.flatten().map(|descriptor| descriptor.path()).peekable();
        // Without the right to trace a process, its descriptors can be listed, but each would seem to be closed.
        if let Some(Err(error)) = open.peek().map(fs::read_link)
            && error.kind() == ErrorKind::PermissionDenied
            && fs::read_dir(directory.join("fd")).is_ok_and(|mut now| now.next().is_some())
        {
            return Err(io::Error::other(format!("process {id}: {error}")));
        }
        if open.any(|descriptor| is_wanted(&descriptor)) {
            holders.push(Process::of(containers, id));
        }
    }
    Ok(holders)
}

/// Uses only cached attributes, because a process may have a file open on a network file system that hangs.
fn stat(path: &Path) -> rustix::io::Result<Statx> {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO)
}

fn identity(file: &Statx) -> (u32, u32, u64) {
    (file.stx_dev_major, file.stx_dev_minor, file.stx_ino)
}

/// Whether the host's `/proc` shows that this process is in another PID namespace. NVML then hides other pods' processes.
pub fn lacks_host_pids(containers: &Containers) -> bool {
    fs::read_link(containers.proc.join("self"))
        .is_ok_and(|own| own != Path::new(&std::process::id().to_string()))
}
