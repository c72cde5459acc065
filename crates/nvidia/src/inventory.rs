//! One look at the node's GPUs.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::kernel::BoundGpu;
use crate::mig::{Mig, Partition};
use crate::nvml::protocol::{GpuFacts, Request, Which};
use crate::nvml::{Access, Session};
use crate::{Channels, DeviceNumber, Fabric, Kernel, Nvml, NvmlError, PciAddress, Unregistered};

/// The minors above this belong to the control nodes.
pub(crate) const MAX_MINOR: u32 = 253;
const LEFT_OUT: &str = "is left out";

/// The GPUs at one moment. It never changes: when the node does, take another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// As NVML spells it, such as `550.163.01`.
    pub driver_version: Option<String>,
    /// The newest CUDA that the driver runs: major and minor.
    pub cuda_version: Option<(u32, u32)>,
    /// The GPUs that answered, by minor.
    pub gpus: Vec<Gpu>,
    /// Their multi-node NVLink fabric.
    pub fabric: Fabric,
    /// The driver's IMEX channels.
    pub channels: Option<Channels>,
    /// What went wrong with the others, and with single queries. Another look may do better.
    pub problems: Vec<String>,
    /// Why each GPU that did not answer is left out, by NVML's index.
    pub silent: BTreeMap<u32, NvmlError>,
    /// How many GPUs NVML has counted, with those that are left out.
    pub listed: usize,
    /// How many more the PCI bus has.
    pub unlisted: usize,
    /// Whether a problem cost a GPU or a partition, and not only a detail.
    pub lacks_devices: bool,
}

/// One physical GPU. A field is `None` where the card does not tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// `GPU-`, then letters, digits and dashes.
    pub uuid: String,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    /// NVML's number for it, which need not be the minor.
    pub index: u32,
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub product_name: Option<String>,
    /// Such as `Nvidia` or `GeForce`.
    pub brand: Option<&'static str>,
    /// Such as `Hopper`.
    pub architecture: Option<&'static str>,
    /// Major and minor.
    pub compute_capability: Option<(i32, i32)>,
    /// All of its memory.
    pub memory_bytes: Option<u64>,
    /// How it reaches system memory: `None`, `HMM` or `ATS`.
    pub addressing_mode: Option<&'static str>,
    /// Whether bad rows of its memory are still in use. `None` if the card could tell, but did not.
    pub remap: Option<Remap>,
    /// Whether it registers with a fabric manager, as on NVSwitch systems from Hopper on.
    pub has_fabric: bool,
    /// Why its NVLink fabric keeps CUDA from starting on it.
    pub unregistered: Option<Unregistered>,
    /// How it can be partitioned, and how it is.
    pub mig: Mig,
    /// Those of its compute instances that a container can be given.
    pub partitions: Vec<Partition>,
    /// Its place on the bus.
    pub pci_address: Option<PciAddress>,
    /// Its root complex, such as `pci0000:00`.
    pub pcie_root: Option<String>,
    /// Its NUMA node.
    pub numa_node: Option<u32>,
    /// Equal for GPUs of this node of which any two are joined by NVLink. `None` without a peer, as in MIG mode.
    pub nvlink_group: Option<String>,
    /// Its nodes in `/dev/dri`.
    pub drm_nodes: Vec<(String, DeviceNumber)>,
}

/// How far a GPU has come in replacing the bad rows of its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remap {
    /// No bad row is in use, or the card does not remap rows.
    Settled,
    /// NVML does not say while the GPU is partitioned.
    Untold,
    /// Its next reset replaces one.
    Pending,
    /// One could not be replaced.
    Failed,
}

impl Inventory {
    /// Asks the NVML at `library`. One GPU's failure or hang costs only that GPU.
    pub fn discover(nvml: &Nvml, library: &Path, kernel: &Kernel) -> Result<Self, NvmlError> {
        // A slow GPU must not keep a mode change on another waiting, nor steady mode changes hide the node.
        let mut attempts = [Access::Yielding, Access::Yielding].into_iter();
        loop {
            match Self::discover_once(nvml, library, kernel, attempts.next().unwrap_or(Access::Reading)) {
                Err(NvmlError::MadeWay) => {}
                found => return found.inspect(|inventory| nvml.note_addresses(&inventory.gpus)),
            }
        }
    }

    fn discover_once(
        nvml: &Nvml,
        library: &Path,
        kernel: &Kernel,
        access: Access<'_>,
    ) -> Result<Self, NvmlError> {
        let (mut session, system) = Session::start(nvml, library, access)?;
        let mut inventory = Self {
            driver_version: system.driver_version,
            cuda_version: system.cuda_version.map(|version| (version / 1000, version % 1000 / 10)),
            gpus: Vec::new(),
            fabric: Fabric::Absent,
            channels: Channels::of(kernel),
            problems: system.failed_queries,
            silent: BTreeMap::new(),
            listed: system.gpu_count as usize,
            unlisted: 0,
            lacks_devices: false,
        };
        let requests =
            (0..system.gpu_count.min(MAX_MINOR + 1)).map(|index| Request::Describe(Which::Index(index)));
        for (index, answer) in (0..).zip(session.query_all::<GpuFacts>(requests.collect())) {
            inventory.silent.extend(answer.as_ref().err().map(|error| (index, error.clone())));
            let added = answer
                .map_err(|error| error.to_string())
                .and_then(|facts| inventory.add(index, facts, kernel));
            inventory.lacks_devices |= added.is_err();
            inventory.problems.extend(added.err().map(|cause| format!("GPU {index} {LEFT_OUT}: {cause}")));
        }
        inventory.fabric = Fabric::ask(&mut session, &mut inventory.gpus);
        // Last, since a GPU that hangs here is asked nothing more.
        inventory.problems.extend(crate::nvlink::assign_groups(&mut session, &mut inventory.gpus));
        inventory.gpus.sort_by_key(|gpu| gpu.minor);
        if session.has_made_way() { Err(NvmlError::MadeWay) } else { Ok(inventory) }
    }

    /// Reports the GPUs that NVML does not even count. `bus` has those that it should.
    pub fn compare_with(&mut self, bus: &[PciAddress]) {
        self.unlisted = bus.len().saturating_sub(self.listed);
        let is_missing = |address: &&PciAddress| {
            self.unlisted > 0 && self.gpus.iter().all(|gpu| gpu.pci_address != Some(**address))
        };
        let missing = Vec::from_iter(bus.iter().filter(is_missing));
        self.problems.extend(missing.iter().map(|address| {
            format!(
                "the GPU at {address} {LEFT_OUT}: it is on the PCI bus, but the driver does not show it. See \
                 `dmesg` and reboot, or exclude it if it is not meant for this driver"
            )
        }));
    }

    /// Whether one of the [`problems`](Self::problems) has cost a GPU or a partition.
    pub fn costs_a_device(problem: &str) -> bool {
        problem.contains(LEFT_OUT)
    }

    /// Whether it has cost a partition.
    pub fn costs_a_partition(problem: &str) -> bool {
        Self::costs_a_device(problem) && problem.starts_with("partition ")
    }

    /// The GPU with this UUID.
    pub fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    fn add(&mut self, index: u32, facts: GpuFacts, kernel: &Kernel) -> Result<(), String> {
        if facts.name.as_deref().is_some_and(|name| name.trim_start_matches("NVIDIA ") == "DGX Display") {
            return Ok(());
        }
        self.problems.extend(facts.failed_queries.iter().map(|failure| format!("GPU {index}: {failure}")));
        let (uuid, minor, pci_address) = identify(&facts, kernel)?;
        if self.gpus.iter().any(|other| other.uuid == uuid || other.minor == minor) {
            return Err(format!("another GPU has its UUID {uuid} or its minor {minor}"));
        }
        let (partitions, problems) = partitions(&facts.mig, minor, kernel);
        self.lacks_devices |= !problems.is_empty();
        self.problems.extend(problems);
        self.gpus.push(Gpu {
            uuid,
            minor,
            index,
            product_name: facts.name,
            brand: facts.brand.map(brand),
            architecture: facts.architecture.map(architecture),
            compute_capability: facts.compute_capability,
            memory_bytes: facts.memory_bytes,
            addressing_mode: facts
                .addressing_mode
                .and_then(|mode| ["None", "HMM", "ATS"].get(mode as usize).copied()),
            remap: facts.remap,
            has_fabric: false,
            unregistered: None,
            mig: facts.mig,
            partitions,
            pci_address,
            pcie_root: pci_address.and_then(|address| kernel.pcie_root(address)),
            numa_node: pci_address.and_then(|address| kernel.numa_node(address)),
            nvlink_group: None,
            drm_nodes: pci_address.map(|address| kernel.drm_nodes(address)).unwrap_or_default(),
        });
        Ok(())
    }
}

/// Joins the capability files in `/proc` with what NVML knows. A bad file costs only its own partition.
pub(crate) fn partitions(mig: &Mig, gpu_minor: u32, kernel: &Kernel) -> (Vec<Partition>, Vec<String>) {
    let (mut partitions, mut problems) = (Vec::new(), Vec::new());
    let mut files = kernel.mig_capabilities(gpu_minor);
    for instance in &mig.instances {
        for (compute, profile) in
            instance.computes.iter().zip(mig.profile(instance.profile_id).into_iter().cycle())
        {
            let absent = || {
                Err(format!(
                    "{} does not exist",
                    kernel.capability_file(gpu_minor, instance.id, Some(compute.id)).display()
                ))
            };
            match files.remove(&(instance.id, compute.id)).unwrap_or_else(absent) {
                Ok(_) if !is_uuid(&compute.uuid) => {
                    problems.push(format!("a partition {LEFT_OUT}: {:?} is no usable UUID", compute.uuid))
                }
                Ok(capabilities) => partitions.push(Partition {
                    profile: profile.clone(),
                    placement: instance.placement,
                    instance_id: instance.id,
                    compute: compute.clone(),
                    capabilities,
                }),
                Err(cause) => problems.push(format!("partition {} {LEFT_OUT}: {cause}", compute.uuid)),
            }
        }
    }
    (partitions, problems)
}

/// No GPU can be handed out without its UUID and minor. What NVML withholds, `/proc` may know.
fn identify(facts: &GpuFacts, kernel: &Kernel) -> Result<(String, u32, Option<PciAddress>), String> {
    let address: Option<PciAddress> = facts.bus_id.as_ref().and_then(|id| id.parse().ok());
    let is_same = |other: &BoundGpu| {
        facts.uuid.is_some() && other.uuid == facts.uuid
            || facts.minor.is_some() && other.minor == facts.minor
    };
    let bound = match address {
        Some(_) if facts.uuid.is_some() && facts.minor.is_some() => None,
        Some(address) => Some(kernel.bound_gpu(address)),
        None => kernel.bound_gpus().find(is_same),
    };
    let minor = facts.minor.or(bound.as_ref().and_then(|gpu| gpu.minor)).filter(|minor| *minor <= MAX_MINOR);
    let address = address.or(bound.as_ref().map(|gpu| gpu.address));
    let uuid = facts.uuid.clone().or(bound.and_then(|gpu| gpu.uuid)).filter(|uuid| is_uuid(uuid));
    Ok((uuid.ok_or("it has no usable UUID")?, minor.ok_or("it has no usable device minor")?, address))
}

/// UUIDs become file names, CDI names and attribute values.
fn is_uuid(text: &str) -> bool {
    text.len() <= 64
        && text.split('-').all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric()))
}

/// Spelled as users' selectors expect.
fn brand(value: u32) -> &'static str {
    const NAMES: &str = "Unknown Quadro Tesla NVS Grid GeForce Titan NvidiaVApps NvidiaVPC NvidiaVCS NvidiaVWS \
                         NvidiaCloudGaming QuadroRTX NvidiaRTX Nvidia GeForceRTX TitanRTX";
    NAMES.split(' ').nth(value as usize).unwrap_or("Unknown")
}

fn architecture(value: u32) -> &'static str {
    match value {
        2 => "Kepler",
        3 => "Maxwell",
        4 => "Pascal",
        5 => "Volta",
        6 => "Turing",
        7 => "Ampere",
        8 => "Ada Lovelace",
        9 => "Hopper",
        10 => "Blackwell",
        13 => "Rubin",
        _ => "Unknown",
    }
}
