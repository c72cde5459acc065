//! Parses the IDs that device plugins give to a GPU, a partition or a replica.

use nvidia::{Gpu, GpuInstance, PciAddress};

const UUID_LENGTH: usize = "GPU-".len() + 36;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    /// The UUID of a GPU or of a partition.
    Uuid(String),
    Minor(u32),
    Address(PciAddress),
    /// An unrecognised ID, which could mean any GPU.
    Unknown,
}

/// Everything by which a device plugin may name one GPU or a part of it.
pub struct GpuIds<'a> {
    pub uuid: &'a str,
    pub minor: u32,
    pub pci_address: Option<PciAddress>,
    pub instances: &'a [GpuInstance],
}

impl<'a> From<&'a Gpu> for GpuIds<'a> {
    fn from(gpu: &'a Gpu) -> Self {
        Self {
            uuid: &gpu.uuid,
            minor: gpu.minor,
            pci_address: gpu.pci_address,
            instances: &gpu.mig.instances,
        }
    }
}

impl DeviceId {
    /// Parses an ID. A numeric ID indexes `by_index`, which lists all GPUs in bus order. [`Gpu::index`] can't be used
    /// for that, because it skips excluded GPUs.
    pub fn parse(id: &str, by_index: &[PciAddress]) -> Self {
        // Drop any suffix: a replica (`::3`), a partition index (`:1`), or GKE's `/gi1` or `/vgpu0`.
        let name = id.split([':', '/']).next().unwrap_or_default();
        // Before driver 470 a partition was `MIG-<GPU UUID>/<instance>/<compute instance>`.
        let name = name.strip_prefix("MIG-").filter(|rest| rest.starts_with("GPU-")).unwrap_or(name);
        let parsed = if name.starts_with("GPU-") || name.starts_with("MIG-") {
            name.get(..UUID_LENGTH).map(|uuid| Self::Uuid(uuid.into()))
        } else if let Some(minor) = name.strip_prefix("nvidia") {
            minor.parse().ok().map(Self::Minor)
        } else if let Ok(address) = id.parse() {
            Some(Self::Address(address))
        } else {
            name.parse().ok().and_then(|index: usize| by_index.get(index)).copied().map(Self::Address)
        };
        parsed.unwrap_or(Self::Unknown)
    }

    pub fn may_be_on(&self, gpu: &GpuIds<'_>) -> bool {
        let mut partitions = gpu.instances.iter().flat_map(|instance| &instance.computes);
        match self {
            Self::Uuid(uuid) => gpu.uuid == uuid || partitions.any(|partition| partition.uuid == *uuid),
            Self::Minor(minor) => gpu.minor == *minor,
            Self::Address(address) => gpu.pci_address.is_none_or(|own| own == *address),
            Self::Unknown => true,
        }
    }
}
