//! The node's hardware, joined with the plugin's faults and records.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::Device;
use model::devices::{self, Allocatable, Catalogue, Kind, gpu_name};
use model::faults::Faults;
use model::record::{HeldDevice, Record, Stage};
use nvidia::{Fabric, Gpu, Inventory, Placement, Remap};
use serde::Serialize;

use crate::local::Local;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    devices: Vec<Device>,
    pub problems: Vec<String>,
    pub driver_version: Option<String>,
    pub maintenance: Option<String>,
    pub excluded: Vec<String>,
    pub gpus: Vec<GpuView>,
    /// The claims that hold IMEX channels.
    pub channel_holders: Vec<Holder>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuView {
    #[serde(flatten)]
    pub whole: Part,
    /// Whether NVML listed the GPU. Otherwise the GPU is known only from a fault or a claim record.
    pub seen: bool,
    pub pci_address: Option<String>,
    pub links: BTreeMap<&'static str, String>,
    pub partitions: Vec<Part>,
}

/// A GPU or a partition.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Part {
    pub name: String,
    /// The GPU's product name, or the partition's profile.
    pub product: Option<String>,
    pub memory_bytes: Option<u64>,
    pub uuid: String,
    pub placement: Option<Placement>,
    pub faults: Vec<String>,
    pub holders: Vec<Holder>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub namespace: String,
    pub claim: String,
    pub uid: String,
    pub device: String,
    /// The pods that used the claim at its last prepare.
    pub pods: Vec<String>,
    pub admin_access: bool,
    pub release_pending: bool,
}

/// Returns the GPU's place in the topology: PCIe root, NUMA node, NVLink group and clique. The text and the JSON output
/// both show every entry.
fn links(gpu: &Gpu, fabric: &Fabric) -> BTreeMap<&'static str, String> {
    let links = [
        ("pcieRoot", gpu.pcie_root.clone()),
        ("numaNode", gpu.numa_node.map(|node| node.to_string())),
        ("nvlinkGroup", gpu.nvlink_group.clone()),
        ("clique", if let Fabric::Ready(clique) = fabric { Some(clique.clone()) } else { None }),
    ];
    links.into_iter().filter_map(|(kind, name)| Some((kind, name?))).collect()
}

impl NodeView {
    pub fn new(local: &Local<'_>, inventory: &Inventory) -> Self {
        let catalogue = Catalogue { inventory, ..Default::default() };
        let mut view = Self {
            devices: catalogue.present().map(|device| devices::device(inventory, &device)).collect(),
            problems: inventory.problems.clone(),
            driver_version: inventory.driver_version.clone(),
            maintenance: local.overrides.maintenance.clone(),
            excluded: local.overrides.excluded.clone(),
            gpus: inventory.gpus.iter().map(|gpu| GpuView::new(gpu, &inventory.fabric)).collect(),
            channel_holders: Vec::new(),
        };
        match &local.faults {
            Ok(faults) => view.add_faults(faults, inventory),
            Err(cause) => view.problems.push(cause.clone()),
        }
        let Some(store) = &local.used_store else { return view };
        let mut uids = store
            .claims
            .uids()
            .inspect_err(|error| view.problems.push(error.to_string()))
            .unwrap_or_default();
        uids.sort();
        for uid in uids {
            match store.claims.read(&uid) {
                Ok(record) => record
                    .iter()
                    .for_each(|record| view.add_holder(record, store.pending_releases.contains(&uid))),
                Err(error) => view.problems.push(error.to_string()),
            }
        }
        view
    }

    fn add_faults(&mut self, faults: &Faults, inventory: &Inventory) {
        // During maintenance the inventory is empty, so show every fault.
        for fault in faults.iter().filter(|fault| inventory.gpus.is_empty() || fault.concerns(inventory)) {
            let gpu = self.gpu(&fault.location.gpu, &fault.name);
            let cause = fault.cause.to_string();
            let is_hit = |part: &&mut Part| {
                fault.location.placement.zip(part.placement).is_none_or(|(a, b)| a.overlaps(b))
            };
            let parts = gpu.partitions.iter_mut().filter(is_hit).chain([&mut gpu.whole]);
            parts.for_each(|part| part.faults.push(cause.clone()));
        }
    }

    fn add_holder(&mut self, record: &Record, release_pending: bool) {
        for device in &record.devices {
            let holder = Holder {
                namespace: record.namespace.clone(),
                claim: record.name.clone(),
                uid: record.uid.clone(),
                device: device.name.clone(),
                pods: record.pods.iter().map(|pod| pod.name.clone()).collect(),
                admin_access: device.admin_access,
                release_pending,
            };
            if device.kind.channel().is_some() {
                self.channel_holders.push(holder);
                continue;
            }
            let gpu = self.gpu(&device.uuid, device.name.trim_end_matches(device.suffix()));
            let partition = gpu.partitions.iter_mut().find(|part| Some(&part.uuid) == partition_uuid(device));
            partition.unwrap_or(&mut gpu.whole).holders.push(holder);
        }
    }

    /// Finds a GPU's entry. A GPU that NVML did not list gets a new entry, so that its faults and holders are shown.
    fn gpu(&mut self, uuid: &str, name: &str) -> &mut GpuView {
        let at = self.gpus.iter().position(|gpu| gpu.whole.uuid == uuid).unwrap_or_else(|| {
            let whole = Part { name: name.into(), uuid: uuid.into(), ..Default::default() };
            self.gpus.push(GpuView { whole, ..Default::default() });
            self.gpus.len() - 1
        });
        &mut self.gpus[at]
    }
}

fn partition_uuid(device: &HeldDevice) -> Option<&String> {
    match device.on_demand().map(|(_, on_demand)| &on_demand.stage) {
        Some(Stage::Made { uuid, .. }) => Some(uuid),
        _ => device.kind.partition()?.uuid.as_ref(),
    }
}

impl GpuView {
    fn new(gpu: &Gpu, fabric: &Fabric) -> Self {
        let partition = |partition| {
            let device = Allocatable { gpu, kind: Kind::Existing(partition) };
            Part {
                name: device.name(),
                product: device.profile_name(),
                memory_bytes: Some(partition.profile.resources.memory_mib << 20),
                uuid: partition.compute.uuid.clone(),
                placement: Some(partition.placement),
                ..Default::default()
            }
        };
        Self {
            whole: Part {
                name: gpu_name(gpu),
                product: gpu.product_name.clone(),
                memory_bytes: gpu.memory_bytes,
                uuid: gpu.uuid.clone(),
                faults: Vec::from_iter(
                    (gpu.remap == Some(Remap::Failed)).then(|| "a row remap has failed".into()),
                ),
                ..Default::default()
            },
            seen: true,
            pci_address: gpu.pci_address.map(|address| address.to_string()),
            links: links(gpu, fabric),
            partitions: gpu.partitions.iter().map(partition).collect(),
        }
    }
}
