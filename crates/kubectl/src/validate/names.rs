//! The names that the driver and its chart publish, and their likely misspellings.

use api::DeviceType::{self, Gpu, ImexChannel, Mig, Vfio};
use api::closest;

use crate::gpu_driver::DRIVER_NAME;
use crate::selector::{Reference, Section, Type};

pub const CLASSES: [(&str, DeviceType); 4] = [
    ("gpu.nvidia.com", DeviceType::Gpu),
    ("mig.nvidia.com", DeviceType::Mig),
    ("imex.nvidia.com", DeviceType::ImexChannel),
    ("vfio.gpu.nvidia.com", DeviceType::Vfio),
];

const STANDARD_DOMAIN: &str = "resource.kubernetes.io";
const STANDARD_ATTRIBUTES: [&str; 3] = ["pciBusID", "pcieRoot", "numaNode"];

const ANY: &[DeviceType] = &[Gpu, Mig, Vfio, ImexChannel];
const FOR_CUDA: &[DeviceType] = &[Gpu, Mig];
/// Each attribute's name and type, and the devices that may have it.
const ATTRIBUTES: [(&str, Type, &[DeviceType]); 18] = [
    ("type", Type::Text, ANY),
    ("uuid", Type::Text, &[Gpu, Mig, Vfio]),
    ("parentUUID", Type::Text, &[Mig]),
    ("profile", Type::Text, &[Mig]),
    ("productName", Type::Text, &[Gpu, Mig, Vfio]),
    ("brand", Type::Text, FOR_CUDA),
    ("architecture", Type::Text, FOR_CUDA),
    ("addressingMode", Type::Text, FOR_CUDA),
    ("cudaComputeCapability", Type::Version, FOR_CUDA),
    ("driverVersion", Type::Version, FOR_CUDA),
    ("cudaDriverVersion", Type::Version, FOR_CUDA),
    ("nvlinkGroup", Type::Text, &[Gpu]),
    ("clique", Type::Text, &[Gpu]),
    ("channel", Type::Int, &[ImexChannel]),
    ("vendorID", Type::Text, &[Vfio]),
    ("deviceID", Type::Text, &[Vfio]),
    ("iommuFDEnabled", Type::Bool, &[Vfio]),
    ("gpuModuleID", Type::Int, &[Gpu, Vfio]),
];
/// A whole GPU has the engines only if it can be partitioned on demand.
const CAPACITIES: [(&str, Type, &[DeviceType]); 9] = [
    ("memory", Type::Quantity, FOR_CUDA),
    ("addressableMemory", Type::Quantity, &[Vfio]),
    ("shares", Type::Quantity, FOR_CUDA),
    ("multiprocessors", Type::Quantity, FOR_CUDA),
    ("copyEngines", Type::Quantity, FOR_CUDA),
    ("decoders", Type::Quantity, FOR_CUDA),
    ("encoders", Type::Quantity, FOR_CUDA),
    ("jpegEngines", Type::Quantity, FOR_CUDA),
    ("ofaEngines", Type::Quantity, FOR_CUDA),
];

/// These labels are one letter away from `gpu`, but name other NVIDIA products.
const OTHER_PRODUCTS: [&str; 2] = ["vgpu", "dpu"];

/// The `known` driver or class of which `name` is a misspelling.
pub fn misspelt<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    // All names under nvidia.com look alike, so compare only what comes before that.
    let label = name.strip_suffix(".nvidia.com").or(name.strip_prefix("nvidia.com/"));
    let meant = match label {
        Some(label) if OTHER_PRODUCTS.contains(&label) => None,
        Some(label) => known.iter().copied().find(|known| {
            closest(label, known.split('.').take(1).chain(known.strip_suffix(".nvidia.com"))).is_some()
        }),
        None => closest(name, known.iter().copied()),
    };
    meant.filter(|_| !known.contains(&name))
}

pub fn misspelt_domain(domain: &str) -> Option<&'static str> {
    let is_another_class = domain != DRIVER_NAME && CLASSES.iter().any(|(class, _)| *class == domain);
    if is_another_class { Some(DRIVER_NAME) } else { misspelt(domain, &[DRIVER_NAME, STANDARD_DOMAIN]) }
}

/// The type of an attribute or a capacity that the driver publishes, and the devices that may have it.
pub fn published(&Reference { section, domain, name }: &Reference) -> Option<(Type, &'static [DeviceType])> {
    let name = name?;
    let listed = |all: &[(&str, Type, &'static [DeviceType])]| {
        all.iter().find(|own| own.0 == name).map(|own| (own.1, own.2))
    };
    match (section, domain) {
        (Section::Attributes, STANDARD_DOMAIN) if STANDARD_ATTRIBUTES.contains(&name) => {
            Some((if name == "numaNode" { Type::Int } else { Type::Text }, ANY))
        }
        (Section::Attributes, DRIVER_NAME)
            if name.strip_prefix("partition").is_some_and(|size| size.parse::<u8>().is_ok()) =>
        {
            Some((Type::Int, &[Gpu, Vfio]))
        }
        (Section::Attributes, DRIVER_NAME) => listed(&ATTRIBUTES),
        (Section::Capacity, DRIVER_NAME) if name.starts_with("memorySlice") => Some((Type::Quantity, &[Mig])),
        (Section::Capacity, DRIVER_NAME) => listed(&CAPACITIES),
        _ => None,
    }
}

/// Suggests a published name for a name that the driver's domain lacks.
pub fn closest_published(section: Section, name: &str) -> Option<String> {
    match section {
        Section::Attributes => closest(name, ATTRIBUTES.map(|own| own.0))
            .map(String::from)
            .or_else(|| Some(format!("{STANDARD_DOMAIN}/{}", closest(name, STANDARD_ATTRIBUTES)?))),
        Section::Capacity => closest(name, CAPACITIES.map(|own| own.0)).map(String::from),
    }
}

/// Suggests a standard attribute. Other drivers publish in the standard domain too, so only a near miss is a mistake.
pub fn misspelt_standard(domain: &str, name: &str) -> Option<&'static str> {
    closest(name, STANDARD_ATTRIBUTES).filter(|meant| domain == STANDARD_DOMAIN && *meant != name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn other_vendors_and_products_are_no_misspellings() {
        let meant = |name| super::misspelt(name, &super::CLASSES.map(|(class, _)| class));
        for name in ["gpus.nvidia.com", "GPU.nvidia.com", "gpu.nvida.com", "gpu.nvidia.io", "nvidia.com/gpu"]
        {
            assert_eq!(meant(name), Some("gpu.nvidia.com"), "{name}");
        }
        for name in
            ["mig.nvidia.com", "gpu.amd.com", "gpu.intel.com", "nic.nvidia.com", "vgpu.nvidia.com", "a100"]
        {
            assert_eq!(meant(name), None, "{name}");
        }
    }
}
