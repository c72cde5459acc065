//! The result of one scan of the whole node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use driver_volume::Volume;
use model::devices::{Catalogue, Holdings};
use nvidia::{Fabric, Gpu, Inventory, Nvml, PciAddress};

use crate::device_nodes::{DeviceNode, DeviceNodes};
use crate::host_dev;
use crate::unavailable::Unavailable;

/// The path of the NVML library, relative to a library volume.
pub const NVML_LIBRARY: &str = "lib64/libnvidia-ml.so.1";

/// A file or directory under the driver's root that is bind-mounted into containers instead of being copied.
#[derive(Debug)]
pub struct HostFile {
    /// The path as this process sees it.
    pub seen_at: PathBuf,
    /// The path inside a container.
    pub place: &'static str,
    pub is_socket: bool,
}

/// The scanned state of a node whose NVIDIA driver is usable.
#[derive(Debug)]
pub struct NodeSnapshot {
    /// When the scan began.
    pub scanned_at: Instant,
    pub boot_id: String,
    pub driver_load: String,
    pub inventory: Inventory,
    /// The GPUs that did not answer, as an earlier scan saw them. The scanner leaves this empty for the plugin to fill.
    pub unresponsive: Vec<Gpu>,
    /// The GPUs that were left out on purpose.
    pub excluded: Vec<PciAddress>,
    /// Those of them that belong to other nodes of the same machine.
    pub foreign: Vec<PciAddress>,
    /// Why the NVLink fabric keeps CUDA from starting on a GPU, by GPU UUID.
    pub unregistered: BTreeMap<String, String>,
    /// What claims hold. Empty until the plugin has read the claims' records.
    pub holdings: Holdings,
    /// Each GPU's last restore after a reset when the scan began. The scanner leaves this empty for the plugin to fill.
    pub restores: BTreeMap<String, Vec<u8>>,
    pub nvml: Nvml,
    pub volume: Volume,
    pub hook: PathBuf,
    pub device_nodes: DeviceNodes,
    pub host_files: Vec<HostFile>,
    /// Maps this process's paths to the host's.
    pub to_host: cdi::RootTransform,
    /// Where this process sees the host's `/dev`.
    pub host_dev: PathBuf,
}

impl NodeSnapshot {
    /// The settings of the GPU with this UUID.
    pub fn settings<'a>(&'a self, gpu: &'a str) -> nvidia::Settings<'a> {
        nvidia::Settings::new(&self.nvml, self.volume.path(), gpu)
    }

    /// The path of the NVML library in the snapshot's volume.
    pub fn library(&self) -> PathBuf {
        self.volume.path().join(NVML_LIBRARY)
    }

    /// The GPUs that answer, and those that have stopped answering.
    pub fn known_gpus(&self) -> impl Iterator<Item = &Gpu> + Clone {
        self.inventory.gpus.iter().chain(&self.unresponsive)
    }

    pub fn known_gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.known_gpus().find(|gpu| gpu.uuid == uuid)
    }

    /// The devices on NVIDIA's driver. The PCI bus has its own scan.
    pub fn catalogue(&self) -> Catalogue<'_> {
        Catalogue { inventory: &self.inventory, holdings: &self.holdings, ..Default::default() }
    }

    /// `Starting` counts as `Absent` if no GPU is waiting for the fabric, as with FABRIC_MODE=1.
    pub fn fabric(&self) -> Fabric {
        match &self.inventory.fabric {
            Fabric::Starting if self.unregistered.is_empty() => Fabric::Absent,
            other => other.clone(),
        }
    }

    /// Queries the fabric's state instead of using the scan's, because a job that starts on a failed fabric hangs.
    pub fn fabric_now(&self) -> Fabric {
        let gpus: Vec<_> = self.inventory.gpus.iter().map(|gpu| gpu.index).collect();
        Fabric::discover(&self.nvml, &self.library(), &gpus)
    }

    /// Fails if the volume lacks `libcuda`. A container keeps the volume that it starts with, so none may start while
    /// the driver is half installed.
    pub fn check_has_cuda(&self) -> Result<(), Unavailable> {
        self.volume
            .manifest()
            .items
            .contains_key("lib64/libcuda.so.1")
            .then_some(())
            .ok_or(Unavailable::NoCuda)
    }

    /// Creates these nodes in the host's `/dev`. Most containers don't need them there, so a failure is only a warning.
    pub fn complete_host_dev(&self, nodes: &[DeviceNode]) -> Option<String> {
        host_dev::complete_hosts(&self.host_dev, nodes).err()
    }

    /// Creates a device node that the NVIDIA driver never creates itself, under the dev root and in the host's `/dev`.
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
    /// The first scan is still running.
    Unknown,
    Unavailable(String),
    /// The plugin is not using the NVIDIA driver, for the given reason.
    Maintenance(String),
    /// The scan succeeded, and the base CDI spec has every device in the snapshot.
    Ready(Arc<NodeSnapshot>),
}

impl NodeState {
    pub fn shared(&self) -> Option<Arc<NodeSnapshot>> {
        if let Self::Ready(node) = self { Some(node.clone()) } else { None }
    }

    pub fn ready(&self) -> Option<&NodeSnapshot> {
        if let Self::Ready(node) = self { Some(node) } else { None }
    }
}
