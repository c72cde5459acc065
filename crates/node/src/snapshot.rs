//! The result of one scan of the whole node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use driver_volume::Volume;
use model::devices::{Catalogue, Holdings};
use nvidia::{Gpu, Inventory, Nvml};

use crate::device_nodes::{DeviceNode, DeviceNodes};
use crate::host_dev;
use crate::unavailable::Unavailable;

/// NVML's path in a volume.
pub const NVML_LIBRARY: &str = "lib64/libnvidia-ml.so.1";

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

    pub(crate) fn all_device_nodes(&self) -> Vec<DeviceNode> {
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
