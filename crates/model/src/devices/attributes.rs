//! Converts an allocatable device to a ResourceSlice device, with all of the Go driver's attributes and capacities.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kubelet_plugin::binary_quantity;
use nvidia::{Fabric, Inventory, PciAddress, Resources};

use super::{Allocatable, Kind};

/// The API server rejects the whole ResourceSlice if any attribute value is longer than this.
const MAX_ATTRIBUTE_BYTES: usize = 64;

/// The capacity names of the engines, in the order of [`Resources::engines`].
const ENGINES: [&str; 6] =
    ["multiprocessors", "copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines"];

/// Builds the published device. A partition inherits its GPU's attributes, except those of NVLink, which it can't use.
pub fn device(inventory: &Inventory, allocatable: &Allocatable<'_>) -> Device {
    let gpu = allocatable.gpu;
    let is_whole = matches!(allocatable.kind, Kind::Whole);
    let attributes = [
        ("type", string(if is_whole { "gpu" } else { "mig" })),
        ("uuid", allocatable.uuid().and_then(string)),
        ("parentUUID", string(&gpu.uuid).filter(|_| !is_whole)),
        ("profile", allocatable.profile_name().as_deref().and_then(string)),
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
        ("nvlinkGroup", gpu.nvlink_group.as_deref().filter(|_| is_whole).and_then(string)),
        (
            "clique",
            if let Fabric::Ready(clique) = &inventory.fabric {
                string(clique).filter(|_| is_whole)
            } else {
                None
            },
        ),
    ];
    let place = topology(gpu.pci_address, gpu.pcie_root.as_deref(), gpu.numa_node);
    let capacity = match allocatable.kind {
        Kind::Whole => {
            gpu.memory_bytes.map(|bytes| BTreeMap::from([capacity("memory", binary_quantity(bytes))]))
        }
        Kind::OnDemand(profile, _) => Some(capacities(profile.resources)),
        Kind::Existing(partition) => {
            let mut resources = partition.profile.resources;
            resources.engines[0] = partition.compute.multiprocessors;
            let slices =
                partition.placement.slices().map(|slice| capacity(&format!("memorySlice{slice}"), count(1)));
            Some(capacities(resources).into_iter().chain(slices).collect())
        }
    };
    Device {
        name: allocatable.name(),
        attributes: Some(named(attributes.into_iter().chain(place))),
        capacity,
        ..Default::default()
    }
}

type Attribute = (&'static str, Option<DeviceAttribute>);

/// The standard attributes, which other drivers' devices have too.
pub(super) fn topology(
    address: Option<PciAddress>,
    root: Option<&str>,
    numa_node: Option<u32>,
) -> [Attribute; 3] {
    [
        ("resource.kubernetes.io/pciBusID", address.and_then(|address| string(&address.to_string()))),
        ("resource.kubernetes.io/pcieRoot", root.and_then(string)),
        ("resource.kubernetes.io/numaNode", numa_node.map(integer)),
    ]
}

/// Leaves out the attributes that have no value.
pub(super) fn named(attributes: impl Iterator<Item = Attribute>) -> BTreeMap<String, DeviceAttribute> {
    attributes.filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

pub fn capacities(resources: Resources) -> BTreeMap<String, DeviceCapacity> {
    let engines =
        ENGINES.into_iter().zip(resources.engines).map(|(name, amount)| capacity(name, count(amount)));
    engines.chain([capacity("memory", binary_quantity(resources.memory_mib << 20))]).collect()
}

pub fn count(amount: u32) -> Quantity {
    Quantity(amount.to_string())
}

pub(super) fn capacity(name: &str, value: Quantity) -> (String, DeviceCapacity) {
    (name.into(), DeviceCapacity { value, request_policy: None })
}

pub(super) fn string(text: &str) -> Option<DeviceAttribute> {
    let text = &text[..text.floor_char_boundary(MAX_ATTRIBUTE_BYTES)];
    (!text.is_empty()).then(|| DeviceAttribute { string: Some(text.into()), ..Default::default() })
}

pub(super) fn integer(number: u32) -> DeviceAttribute {
    DeviceAttribute { int: Some(number.into()), ..Default::default() }
}

/// Converts a version to strict SemVer, which has three numbers without leading zeros: `535.104.05` becomes
/// `535.104.5`.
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
