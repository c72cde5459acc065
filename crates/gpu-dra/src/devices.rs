//! The inventory as Kubernetes devices. Names, attributes and capacities are the Go driver's.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity};
use kubelet_plugin::binary_quantity;
use nvidia::{Gpu, Inventory};

/// One longer value would get the whole slice refused.
const MAX_ATTRIBUTE_BYTES: usize = 64;

pub fn gpu_name(gpu: &Gpu) -> String {
    format!("gpu-{}", gpu.minor)
}

/// The GPUs that can be handed out whole.
pub fn whole_gpus(inventory: &Inventory) -> impl Iterator<Item = &Gpu> {
    inventory.gpus.iter().filter(|gpu| !gpu.mig_enabled)
}

pub fn published(inventory: &Inventory) -> Vec<Device> {
    whole_gpus(inventory).map(|gpu| whole_gpu(inventory, gpu)).collect()
}

fn whole_gpu(inventory: &Inventory, gpu: &Gpu) -> Device {
    let attributes = [
        ("type", string("gpu")),
        ("uuid", string(&gpu.uuid)),
        ("productName", gpu.product_name.as_deref().and_then(string)),
        ("brand", gpu.brand.and_then(string)),
        ("architecture", gpu.architecture.and_then(string)),
        ("addressingMode", gpu.addressing_mode.and_then(string)),
        (
            "cudaComputeCapability",
            gpu.compute_capability.and_then(|(major, minor)| version(&format!("{major}.{minor}"))),
        ),
        ("driverVersion", inventory.driver_version.as_deref().and_then(version)),
        (
            "cudaDriverVersion",
            inventory.cuda_version.and_then(|(major, minor)| version(&format!("{major}.{minor}"))),
        ),
        ("resource.kubernetes.io/pciBusID", gpu.pci_address.and_then(|address| string(&address.to_string()))),
        ("resource.kubernetes.io/pcieRoot", gpu.pcie_root.as_deref().and_then(string)),
        ("resource.kubernetes.io/numaNode", gpu.numa_node.map(integer)),
    ];
    let memory = |bytes| DeviceCapacity { value: binary_quantity(bytes), request_policy: None };
    Device {
        name: gpu_name(gpu),
        attributes: Some(
            attributes.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
        ),
        capacity: gpu.memory_bytes.map(|bytes| BTreeMap::from([("memory".into(), memory(bytes))])),
        ..Default::default()
    }
}

fn string(text: &str) -> Option<DeviceAttribute> {
    let text = &text[..text.floor_char_boundary(MAX_ATTRIBUTE_BYTES)];
    (!text.is_empty()).then(|| DeviceAttribute { string: Some(text.into()), ..Default::default() })
}

fn integer(number: u32) -> DeviceAttribute {
    DeviceAttribute { int: Some(number.into()), ..Default::default() }
}

/// Strict SemVer: three numbers without leading zeros, so `535.104.05` is `535.104.5`.
fn version(text: &str) -> Option<DeviceAttribute> {
    let numbers: Vec<u32> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let part = |at: usize| numbers.get(at).copied().unwrap_or(0);
    let version = format!("{}.{}.{}", part(0), part(1), part(2));
    (numbers.len() <= 3).then(|| DeviceAttribute { version: Some(version), ..Default::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_become_semver_or_are_left_out() {
        let cases = [
            ("535.104.05", Some("535.104.5")),
            ("550.78", Some("550.78.0")),
            ("1.2.3.4", None),
            ("r550", None),
        ];
        for (text, expected) in cases {
            assert_eq!(version(text).and_then(|attribute| attribute.version).as_deref(), expected);
        }
    }

    #[test]
    fn a_long_string_is_cut_between_characters() {
        assert_eq!(string(&"€".repeat(30)).unwrap().string.unwrap(), "€".repeat(21));
    }
}
