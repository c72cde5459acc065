//! The names that the driver and its chart publish, and their likely misspellings.

use api::{DeviceType, closest};

use crate::gpu_driver::DRIVER_NAME;
use crate::selector::Section;

pub const CLASSES: [(&str, DeviceType); 4] = [
    ("gpu.nvidia.com", DeviceType::Gpu),
    ("mig.nvidia.com", DeviceType::Mig),
    ("imex.nvidia.com", DeviceType::ImexChannel),
    ("vfio.gpu.nvidia.com", DeviceType::Vfio),
];

const STANDARD_DOMAIN: &str = "resource.kubernetes.io";
const STANDARD_ATTRIBUTES: [&str; 3] = ["pciBusID", "pcieRoot", "numaNode"];
const ATTRIBUTES: [&str; 18] = [
    "type",
    "uuid",
    "parentUUID",
    "profile",
    "productName",
    "brand",
    "architecture",
    "addressingMode",
    "cudaComputeCapability",
    "driverVersion",
    "cudaDriverVersion",
    "nvlinkGroup",
    "clique",
    "channel",
    "vendorID",
    "deviceID",
    "iommuFDEnabled",
    "gpuModuleID",
];
const CAPACITIES: [&str; 9] = [
    "memory",
    "addressableMemory",
    "shares",
    "multiprocessors",
    "copyEngines",
    "decoders",
    "encoders",
    "jpegEngines",
    "ofaEngines",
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

/// Whether the driver has this attribute or capacity in its own domain.
pub fn is_published(section: Section, name: &str) -> bool {
    match section {
        Section::Attributes => {
            ATTRIBUTES.contains(&name)
                || name.strip_prefix("partition").is_some_and(|size| size.parse::<u8>().is_ok())
        }
        Section::Capacity => CAPACITIES.contains(&name) || name.starts_with("memorySlice"),
    }
}

/// Suggests a published name for a name that the driver's domain lacks.
pub fn closest_published(section: Section, name: &str) -> Option<String> {
    match section {
        Section::Attributes => closest(name, ATTRIBUTES)
            .map(String::from)
            .or_else(|| Some(format!("{STANDARD_DOMAIN}/{}", closest(name, STANDARD_ATTRIBUTES)?))),
        Section::Capacity => closest(name, CAPACITIES).map(String::from),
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
