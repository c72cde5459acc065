//! One look at the whole node: its driver, GPUs and device nodes.
//!
//! A late driver, an upgrade and a lost GPU are all one case: the look goes stale, and another is taken.

mod device_nodes;
mod exclusions;
pub mod fabric;
mod host_dev;
mod scanner;
mod uvm;
mod volume;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

pub use device_nodes::{DeviceNode, DeviceNodes, ExtraModule, number_of};
use driver_volume::{StoreError, Volume};
use nvidia::{Gpu, Inventory, Nvml, NvmlError};
pub use uvm::exec_in_root;

pub use self::exclusions::Exclusions;
pub use self::scanner::{Scan, Scanner, hook_source};
use crate::devices::{Catalogue, Holdings};

/// NVML's path in a volume.
pub const NVML_LIBRARY: &str = "lib64/libnvidia-ml.so.1";

/// The hook's name in the volume root. A pod of an earlier release, which overlaps in a rollout, keeps
/// installing its own as `gpu-dra-hook`, and that one would not put staged mounts in place.
pub const HOOK_FILE: &str = "gpu-dra-setup-hook";

/// Why the node has no GPU to offer.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error(
        "{0}\nIf the driver is installed elsewhere, set --nvidia-driver-root (Helm: nvidiaDriverRoot) or \
         --driver-search-path"
    )]
    NoDriver(Box<driver_volume::NotFound>),
    #[error(transparent)]
    Unsupported(#[from] driver_volume::Unsupported),
    #[error(
        "the loaded kernel module is version {loaded}, but the driver's files are {installed}, and no copy of \
         {loaded} is saved; reload the module, or install the matching files"
    )]
    Mismatch { loaded: String, installed: String },
    #[error("the driver has no libcuda; install the package that has it")]
    NoCuda,
    #[error("the library volume: {0}")]
    Volume(#[from] StoreError),
    #[error("NVML at {0}: {1}")]
    Nvml(PathBuf, NvmlError),
    #[error("CUDA needs the nvidia-uvm module, which is not loaded: {0}. Run `modprobe nvidia-uvm` at boot")]
    NoUvm(String),
    #[error("cannot find the numbers of /dev/nvidiactl: /proc/devices lists no driver, and {0} is no device")]
    NoControlNode(PathBuf),
}

/// A file or directory of the driver's root that containers get as it is, and not as a copy.
#[derive(Debug)]
pub struct HostFile {
    /// Where this process sees it.
    pub seen_at: PathBuf,
    /// Where a container gets it.
    pub place: &'static str,
    pub is_socket: bool,
}

/// A node that can hand out GPUs.
#[derive(Debug)]
pub struct NodeSnapshot {
    /// When the look began.
    pub seen_at: Instant,
    pub boot_id: String,
    pub driver_load: String,
    pub inventory: Inventory,
    /// The GPUs that did not answer, as an earlier look saw them. Only the plugin remembers that.
    pub unresponsive: Vec<Gpu>,
    /// Why the NVLink fabric keeps CUDA from starting on a GPU, by its UUID.
    pub unregistered: BTreeMap<String, String>,
    /// Empty until the plugin has read its records.
    pub holdings: Holdings,
    pub nvml: Nvml,
    pub volume: Volume,
    pub hook: PathBuf,
    pub device_nodes: DeviceNodes,
    pub host_files: Vec<HostFile>,
    /// From this process's paths to the host's.
    pub to_host: cdi::RootTransform,
    /// Where this process sees the host's `/dev`.
    pub host_dev: PathBuf,
}

impl NodeSnapshot {
    /// The NVML of its volume.
    pub fn library(&self) -> PathBuf {
        self.volume.path().join(NVML_LIBRARY)
    }

    pub fn catalogue(&self) -> Catalogue<'_> {
        Catalogue { inventory: &self.inventory, holdings: &self.holdings }
    }

    /// A container keeps the volume that it starts with, so none may start while an install is half done.
    pub fn check_has_cuda(&self) -> Result<(), Unavailable> {
        self.volume
            .manifest()
            .items
            .contains_key("lib64/libcuda.so.1")
            .then_some(())
            .ok_or(Unavailable::NoCuda)
    }

    /// Gives the host these nodes. Most containers do without, so a failure is only worth a warning.
    pub fn complete_host_dev(&self, nodes: &[DeviceNode]) -> Option<String> {
        host_dev::complete_hosts(&self.host_dev, nodes).err()
    }

    /// Makes a node that the driver never does, under the dev root and in the host's `/dev`.
    pub fn make_in_dev_root(&self, node: &DeviceNode, kernel: &nvidia::Kernel) -> Option<String> {
        let made = host_dev::make(&self.device_nodes.directory, node, kernel);
        let failure =
            made.err().map(|cause| format!("cannot make {} under the dev root: {cause}", node.name));
        failure.or(self.complete_host_dev(std::slice::from_ref(node)))
    }

    fn all_device_nodes(&self) -> Vec<DeviceNode> {
        let (nodes, gpus) = (&self.device_nodes, self.inventory.gpus.iter());
        let capabilities = gpus
            .clone()
            .flat_map(|gpu| &gpu.partitions)
            .flat_map(|p| nodes.of_partition(p).unwrap_or_default());
        nodes
            .control
            .iter()
            .chain(&nodes.optional)
            .cloned()
            .chain(gpus.map(|gpu| nodes.parent(gpu)))
            .chain(capabilities)
            .collect()
    }
}

#[derive(Clone)]
pub enum NodeState {
    /// The first look is under way.
    Unknown,
    Unavailable(String),
    /// The plugin keeps its hands off the driver, for this reason.
    Maintenance(String),
    /// The base spec has every device of this node.
    Ready(Arc<NodeSnapshot>),
}

impl NodeState {
    pub fn ready(&self) -> Option<&NodeSnapshot> {
        if let Self::Ready(node) = self { Some(node) } else { None }
    }
}
