//! The GPUs as the PCI bus shows them, and their VFIO devices. Names and attributes match the Go driver's.

use api::cluster::VFIO_PREFIX;
pub use api::cluster::is_vfio;
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};
use kubelet_plugin::binary_quantity;
use nvidia::{PciAddress, PciDetails, PciDriver};
use uuid::Uuid;

use super::attributes::{capacity, integer, named, string, topology};
use crate::fabric::FabricPartitions;

/// One scan of the PCI bus. Unlike NVML's inventory, it has the GPUs on VFIO, and needs no NVIDIA driver.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bus {
    /// The GPUs that are not excluded.
    pub gpus: Vec<BusGpu>,
    /// Whether VFIO devices are published. Existing claims keep theirs either way.
    pub offers_vfio: bool,
    pub has_iommufd: bool,
    /// `None` unless claims get fabric partitions on this node.
    pub fabric: Option<FabricPartitions>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BusGpu {
    /// The name of its VFIO device.
    pub name: String,
    pub pci: PciDetails,
    /// NVML's UUID if that has ever been seen, so that a VFIO claim and a container's claim take the same lock.
    /// Otherwise it is the [`vfio_uuid`].
    pub uuid: String,
    pub module_id: Option<u32>,
    /// Why it can't be passed through.
    pub obstacle: Option<String>,
    /// Whether a VFIO claim holds it, so that it is not published for containers.
    pub is_passed_through: bool,
    /// Whether none of its devices may be published, because it is still being given back.
    pub is_withheld: bool,
}

/// The name of the VFIO device of the GPU at this position on the bus.
pub fn vfio_name(position: usize) -> String {
    format!("{VFIO_PREFIX}{position}")
}

/// The `uuid` attribute of a VFIO device.
pub fn vfio_uuid(address: PciAddress) -> String {
    Uuid::new_v5(&Uuid::NAMESPACE_DNS, address.to_string().as_bytes()).to_string()
}

impl Bus {
    pub fn gpu(&self, uuid: &str) -> Option<&BusGpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    pub fn at(&self, address: PciAddress) -> Option<&BusGpu> {
        self.gpus.iter().find(|gpu| gpu.pci.address == address)
    }

    /// Whether the node needs no NVIDIA driver, because all of its GPUs are for passthrough.
    pub fn is_only_for_vms(&self) -> bool {
        self.offers_vfio && !self.gpus.is_empty() && self.gpus.iter().all(BusGpu::is_reserved_for_vms)
    }

    /// The GPUs whose VFIO device may be published.
    pub fn offered(&self) -> impl Iterator<Item = &BusGpu> {
        self.gpus.iter().filter(|gpu| self.offers_vfio && gpu.obstacle.is_none() && !gpu.is_withheld)
    }

    pub fn vfio_device(&self, gpu: &BusGpu) -> Device {
        let pci = &gpu.pci;
        let own = [
            ("type", string("vfio")),
            ("uuid", string(&vfio_uuid(pci.address))),
            ("productName", string(pci.product_name().unwrap_or("UNKNOWN_DEVICE"))),
            ("vendorID", string("0x10de")),
            ("deviceID", string(&format!("{:#06x}", pci.device_id))),
            ("iommuFDEnabled", Some(DeviceAttribute { bool: Some(self.has_iommufd), ..Default::default() })),
        ];
        let place = topology(Some(pci.address), pci.pcie_root.as_deref(), pci.numa_node);
        let mut device = Device {
            name: gpu.name.clone(),
            attributes: Some(named(own.into_iter().chain(place))),
            capacity: Some([capacity("addressableMemory", binary_quantity(pci.addressable_bytes))].into()),
            ..Default::default()
        };
        self.add_fabric_attributes(&gpu.uuid, &mut device);
        device
    }

    /// Adds `gpuModuleID` and `partition<N>` to a whole GPU or to its VFIO device.
    pub fn add_fabric_attributes(&self, uuid: &str, device: &mut Device) {
        let Some((fabric, module)) = self.fabric.as_ref().zip(self.gpu(uuid).and_then(|gpu| gpu.module_id))
        else {
            return;
        };
        let partitions =
            fabric.by_size(module).into_iter().map(|(size, id)| (format!("partition{size}"), id));
        let all = partitions.chain([("gpuModuleID".into(), module)]);
        device.attributes.get_or_insert_default().extend(all.map(|(name, value)| (name, integer(value))));
    }
}

impl BusGpu {
    /// Whether the GPU can be passed through although NVML does not show it.
    pub fn is_reserved_for_vms(&self) -> bool {
        self.is_passed_through || self.pci.driver.as_ref().is_some_and(PciDriver::reserves_for_vms)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_uuid_is_the_go_drivers() {
        assert_eq!(super::vfio_uuid("0000:65:00.0".parse().unwrap()), "8533fd84-02c8-5350-bd10-3cf08fc7bcd0");
    }
}
