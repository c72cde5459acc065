//! Builds a [`Gpu`] from NVML's answers and the kernel's files.

use crate::kernel::{BoundGpu, Kernel};
use crate::nvml::protocol::GpuFacts;
use crate::types::{Gpu, MAX_MINOR, Mig, Partition, PciAddress};

/// Marks a problem that removes a device from the inventory. Callers match on this text.
pub(crate) const LEFT_OUT: &str = "is left out";

/// The GPU, and a problem for each MIG device that is left out. The fabric and NVLink fields are filled in later.
pub(crate) fn gpu(index: u32, facts: GpuFacts, kernel: &Kernel) -> Result<(Gpu, Vec<String>), String> {
    let (uuid, minor, pci_address) = identify(&facts, kernel)?;
    let (partitions, problems) = partitions(&facts.mig, minor, kernel);
    let bus = kernel.pci_bus();
    let gpu = Gpu {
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
        module_id: facts.module_id.filter(|id| *id != 0),
        unregistered: None,
        mig: facts.mig,
        partitions,
        pci_address,
        pcie_root: pci_address.and_then(|address| bus.pcie_root(address)),
        numa_node: pci_address.and_then(|address| bus.numa_node(address)),
        nvlink_group: None,
        nvlink_neighbours: Vec::new(),
        is_switched: false,
        drm_nodes: pci_address.map(|address| kernel.drm_nodes(address)).unwrap_or_default(),
    };
    Ok((gpu, problems))
}

/// Pairs NVML's MIG devices with their capability files. A bad file removes only its own partition, and is
/// returned as a problem.
pub(crate) fn partitions(mig: &Mig, gpu_minor: u32, kernel: &Kernel) -> (Vec<Partition>, Vec<String>) {
    let (mut partitions, mut problems) = (Vec::new(), Vec::new());
    let mut files = kernel.capability_files().read(gpu_minor);
    for instance in &mig.instances {
        for (compute, profile) in
            instance.computes.iter().zip(mig.profile(instance.profile_id).into_iter().cycle())
        {
            let absent = || {
                Err(format!(
                    "{} does not exist",
                    kernel.capability_files().path(gpu_minor, instance.id, Some(compute.id)).display()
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

/// The GPU's UUID, minor and address. A GPU is unusable without the first two, so `/proc` fills in what NVML
/// does not report.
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

/// Whether the text is safe in a file name, a CDI name and an attribute value, where UUIDs are used.
fn is_uuid(text: &str) -> bool {
    text.len() <= 64
        && text.split('-').all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric()))
}

/// The name of an `nvmlBrandType_t`, spelled as users' CEL selectors expect.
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
