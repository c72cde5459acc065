//! Reads `kubelet_internal_checkpoint`, in which the kubelet records device plugins' devices and allocations.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use driver_volume::Root;
use serde::Deserialize;

/// The size limit of the checkpoint. A thousand replicas of each of 32 GPUs take under 2 MiB.
const MAX_BYTES: u64 = 16 << 20;
const VENDOR: &str = "nvidia.com/";

/// The fields are optional because Go writes an empty list or map as `null`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Checkpoint {
    pod_device_entries: Option<Vec<Allocation>>,
    /// The IDs of the healthy devices, by resource.
    registered_devices: Option<BTreeMap<String, Option<Vec<String>>>>,
}

#[derive(Deserialize)]
struct Allocation {
    #[serde(rename = "PodUID")]
    pod: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    #[serde(rename = "DeviceIDs")]
    by_numa_node: Option<BTreeMap<String, Vec<String>>>,
}

impl Checkpoint {
    pub fn read(directory: &Path) -> io::Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Envelope {
            data: Checkpoint,
        }
        let bytes = Root::open(directory)?.read("kubelet_internal_checkpoint", MAX_BYTES)?;
        Ok(serde_json::from_slice::<Envelope>(&bytes)?.data)
    }

    /// The device IDs that are registered for the resource `nvidia.com/<name>`.
    pub fn registered(&self, name: &str) -> Vec<&str> {
        self.ids(|resource, _| resource.strip_prefix(VENDOR) == Some(name))
    }

    pub fn registered_gpus(&self) -> Vec<&str> {
        self.ids(is_gpu)
    }

    /// Whether the kubelet knows any GPU resource. It keeps a resource for five minutes after the plugin has gone,
    /// possibly without its devices.
    pub fn knows_gpus(&self) -> bool {
        let mut resources = self.registered_devices.iter().flat_map(BTreeMap::keys);
        resources.any(|resource| is_gpu_resource(resource)) || !self.registered_gpus().is_empty()
    }

    /// The IDs of each pod's GPUs, by pod UID.
    pub fn held(&self) -> BTreeMap<&str, Vec<&str>> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for Allocation { pod, resource, by_numa_node } in self.pod_device_entries.iter().flatten() {
            for id in
                by_numa_node.iter().flat_map(BTreeMap::values).flatten().filter(|id| is_gpu(resource, id))
            {
                held.entry(pod.as_str()).or_default().push(id.as_str());
            }
        }
        held
    }

    fn ids(&self, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<&str> {
        let resources = self.registered_devices.iter().flatten();
        let all = resources.flat_map(|(resource, ids)| ids.iter().flatten().map(move |id| (resource, id)));
        all.filter(|(resource, id)| is_wanted(resource, id)).map(|(_, id)| id.as_str()).collect()
    }
}

/// Whether a device is a GPU. NVIDIA's network cards are also under `nvidia.com/`, and a GPU resource can be given any
/// name, so the ID is checked too.
fn is_gpu(resource: &str, id: &str) -> bool {
    is_gpu_resource(resource)
        || resource.starts_with(VENDOR) && ["GPU-", "MIG-"].iter().any(|kind| id.starts_with(kind))
}

/// Whether the resource has one of the names that NVIDIA's device plugin usually uses.
pub fn is_gpu_resource(resource: &str) -> bool {
    resource
        .strip_prefix(VENDOR)
        .is_some_and(|name| ["gpu", "gpu.shared"].contains(&name) || name.starts_with("mig-"))
}
