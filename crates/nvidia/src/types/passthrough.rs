//! What sysfs says about a GPU that may be passed through to a virtual machine.

use super::device_node::DeviceNumber;
use super::pci::{PciAddress, PciDriver};

/// The names of NVIDIA's GPUs by PCI device ID.
const NAMES: &str = include_str!("gpu-names.txt");

/// A GPU as its PCI device shows it, whatever its driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciDetails {
    /// The GPU's PCI address.
    pub address: PciAddress,
    /// The kernel driver that the GPU is bound to, if any.
    pub driver: Option<PciDriver>,
    /// The PCI device ID, such as `0x2330`.
    pub device_id: u16,
    /// The PCIe root complex, such as `pci0000:00`.
    pub pcie_root: Option<String>,
    /// The NUMA node that the GPU is attached to.
    pub numa_node: Option<u32>,
    /// The size of its 64-bit BARs, rounded up to a power of two. A virtual machine needs that much address space.
    pub addressable_bytes: u64,
    /// `None` if no IOMMU isolates the GPU.
    pub group: Option<IommuGroup>,
    /// How many SR-IOV virtual functions are enabled.
    pub virtual_functions: u32,
    /// Whether its configuration space reads as all ones. A GPU on NVIDIA's driver is not asked, since that wakes it.
    pub is_off_the_bus: bool,
}

/// The devices that the IOMMU can't keep apart from a GPU. PCI bridges are left out, because VFIO ignores them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IommuGroup {
    /// The `N` of `/dev/vfio/N`.
    pub number: u32,
    /// The GPU and its other functions.
    pub functions: Vec<PciAddress>,
    /// The names of all other devices.
    pub foreign: Vec<String>,
}

/// The device nodes through which VFIO offers a GPU, each with its path below `/dev`. A missing node is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VfioNodes {
    /// `vfio/<group>`, of the legacy interface.
    pub group: Option<(String, DeviceNumber)>,
    /// `vfio/devices/vfio<N>` for each function, of the iommufd interface.
    pub devices: Vec<(String, DeviceNumber)>,
}

impl PciDetails {
    /// The name in the PCI ID Repository, such as `GA100 [A100 PCIe 40GB]`.
    pub fn product_name(&self) -> Option<&'static str> {
        let id = format!("{:04x} ", self.device_id);
        NAMES.lines().find_map(|line| line.strip_prefix(&id))
    }

    /// The GPU's IOMMU group, or why the GPU can't be passed through and how to change that.
    pub fn usable_group(&self) -> Result<&IommuGroup, String> {
        match &self.group {
            _ if self.is_off_the_bus => Err("it has fallen off the bus; reboot the node".into()),
            None => {
                Err("it is in no IOMMU group. Turn VT-d or AMD-Vi on in the firmware, and boot the kernel \
                         with intel_iommu=on on Intel"
                    .into())
            }
            Some(group) if !group.foreign.is_empty() => Err(format!(
                "its IOMMU group {} also has {}, which a virtual machine would get too. Turn ACS on in the \
                 firmware, or move the card to another slot",
                group.number,
                group.foreign.join(", ")
            )),
            Some(_) if self.virtual_functions > 0 => {
                Err("it has SR-IOV virtual functions; write 0 to its sriov_numvfs".into())
            }
            Some(group) => Ok(group),
        }
    }
}

impl VfioNodes {
    /// The nodes of both interfaces.
    pub fn all(&self) -> impl Iterator<Item = &(String, DeviceNumber)> {
        self.group.iter().chain(&self.devices)
    }
}
