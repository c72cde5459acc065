//! IOMMU groups and VFIO's device nodes in sysfs. Reading them needs no NVIDIA driver.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::Kernel;
use super::pci_bus::device_number;
use super::text_files::{list, read, read_from_driver};
use crate::types::{DeviceNumber, IommuGroup, PciAddress, PciDetails, PciDriver, VfioNodes};

const PCI_BRIDGE_CLASS: &str = "0x0604";
const DISPLAY_CLASS: &str = "0x03";
const BARS: usize = 6;
/// The bits of a BAR's flags that tell its type, and their value for a 64-bit BAR.
const BAR_TYPE: (u64, u64) = (0x6, 0x4);

impl Kernel {
    /// The directory `/sys/bus/pci`.
    pub fn pci_directory(&self) -> PathBuf {
        self.sys.join("bus/pci")
    }

    /// NVIDIA's GPUs on the PCI bus, in the order of their addresses.
    pub fn pci_gpus(&self) -> Vec<PciDetails> {
        self.pci_addresses().into_iter().filter_map(|address| self.pci_details(address)).collect()
    }

    /// The addresses of NVIDIA's GPUs on the PCI bus.
    pub fn pci_addresses(&self) -> Vec<PciAddress> {
        self.pci_bus().gpus().iter().map(|gpu| gpu.address).collect()
    }

    /// Whether the node has GPUs, and all of them are bound to VFIO or `pci-stub`.
    pub fn has_only_gpus_for_vms(&self) -> bool {
        let gpus = self.pci_bus().gpus();
        !gpus.is_empty() && gpus.iter().all(|gpu| gpu.is_reserved_for_vms())
    }

    /// Whether NVIDIA's driver has no GPU, and none is waiting for that driver to be loaded.
    pub fn has_no_gpu_for_nvml(&self) -> bool {
        let is_loaded = || self.module_version().is_some() && !self.pci_bus().gpus().is_empty();
        self.has_only_gpus_for_vms() || self.bound_addresses().is_empty() && is_loaded()
    }

    /// `None` if there is no device at the address.
    pub fn pci_details(&self, address: PciAddress) -> Option<PciDetails> {
        let (bus, driver) = (self.pci_bus(), self.pci_driver(address));
        let device = bus.device(address);
        Some(PciDetails {
            address,
            device_id: hexadecimal(&read(&device.join("device"))?)?.try_into().ok()?,
            pcie_root: bus.pcie_root(address),
            numa_node: bus.numa_node(address),
            addressable_bytes: addressable_bytes(&read(&device.join("resource")).unwrap_or_default()),
            group: self.iommu_group(address),
            // A read of `sriov_numvfs` would wait for the device's lock, which an unbind may hold for good.
            virtual_functions: (0..)
                .take_while(|n| device.join(format!("virtfn{n}")).is_symlink())
                .last()
                .map_or(0, |n| n + 1),
            is_off_the_bus: driver != Some(PciDriver::Nvidia)
                && vendor_on_the_bus(&device) == Some([0xff; 2]),
            driver,
        })
    }

    /// The driver that a PCI device is bound to.
    pub fn pci_driver(&self, address: PciAddress) -> Option<PciDriver> {
        self.pci_bus().driver(address)
    }

    /// The name under which a loaded module's PCI driver is registered. The two may differ in `-` and `_`.
    pub fn registered_pci_driver(&self, module: &str) -> Option<String> {
        let names = list(&self.pci_directory().join("drivers"));
        names.into_iter().find(|name| name.replace('-', "_") == module.replace('-', "_"))
    }

    /// The device's `driver_override`, which is empty if it has none. The read waits for a running bind or unbind, and
    /// gives `None` if that takes too long.
    pub fn driver_override(&self, address: PciAddress) -> Option<String> {
        let text = read_from_driver(self.pci_bus().device(address).join("driver_override"))?;
        Some(if text == "(null)" { String::new() } else { text })
    }

    /// The device's identity in the form of a module's aliases, such as `pci:v000010DEd00002330sv…`.
    pub fn modalias(&self, address: PciAddress) -> Option<String> {
        read(&self.pci_bus().device(address).join("modalias"))
    }

    /// The nodes that exist while the group's functions are bound to VFIO.
    pub fn vfio_nodes(&self, group: &IommuGroup) -> VfioNodes {
        let of_function = |address: &PciAddress| {
            let directory = self.pci_bus().device(*address).join("vfio-dev");
            let name = list(&directory).pop()?;
            Some((format!("vfio/devices/{name}"), device_number(&directory.join(name))?))
        };
        let name = format!("vfio/{}", group.number);
        VfioNodes {
            group: device_number(&self.sys.join("class").join(&name)).map(|number| (name, number)),
            devices: group.functions.iter().filter_map(of_function).collect(),
        }
    }

    /// `/dev/vfio/vfio`, the node of VFIO's legacy API.
    pub fn vfio_container_node(&self) -> Option<(String, DeviceNumber)> {
        Some(("vfio/vfio".into(), device_number(&self.sys.join("class/misc/vfio"))?))
    }

    /// `/dev/iommu`, the node of iommufd.
    pub fn iommufd_node(&self) -> Option<(String, DeviceNumber)> {
        Some(("iommu".into(), device_number(&self.sys.join("class/misc/iommu"))?))
    }

    /// Whether `nvidia-drm` does kernel mode setting, for which it keeps the GPUs open without any process.
    pub fn has_kernel_mode_setting(&self) -> bool {
        read(&self.sys.join("module/nvidia_drm/parameters/modeset")).is_some_and(|value| value == "Y")
    }

    /// Whether the node has NVSwitches for a fabric manager. From Blackwell on, it reaches them through InfiniBand.
    pub fn has_managed_fabric(&self) -> bool {
        let adapters = self.sys.join("class/infiniband");
        let manages_switches = |name: &String| {
            read(&adapters.join(name).join("device/vpd")).is_some_and(|vpd| vpd.contains("SW_MNG"))
        };
        self.has_nvswitches() || list(&adapters).iter().any(manages_switches)
    }

    fn iommu_group(&self, address: PciAddress) -> Option<IommuGroup> {
        let directory = self.pci_bus().device(address).join("iommu_group");
        let number = fs::read_link(&directory).ok()?.file_name()?.to_str()?.parse().ok()?;
        // VFIO's unsafe mode makes up groups, which isolate nothing.
        if read(&directory.join("name")).is_some_and(|name| name == "vfio-noiommu") {
            return None;
        }
        let (mut functions, mut foreign) = (Vec::new(), Vec::new());
        for name in list(&directory.join("devices")) {
            let class = read(&directory.join("devices").join(&name).join("class")).unwrap_or_default();
            match name.parse() {
                // A virtual machine's slot may have several GPUs as its functions.
                Ok(member) if member != address && class.starts_with(DISPLAY_CLASS) => foreign.push(name),
                Ok(member) if address.is_same_device(member) => functions.push(member),
                _ if class.starts_with(PCI_BRIDGE_CLASS) => {}
                _ => foreign.push(name),
            }
        }
        functions.contains(&address).then_some(IommuGroup { number, functions, foreign })
    }
}

fn vendor_on_the_bus(device: &Path) -> Option<[u8; 2]> {
    let mut vendor = [0; 2];
    File::open(device.join("config")).and_then(|mut file| file.read_exact(&mut vendor)).ok().map(|()| vendor)
}

fn hexadecimal(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// Each line of a device's `resource` file has a region's first address, last address and flags.
fn addressable_bytes(resources: &str) -> u64 {
    let size = |line: &str| {
        let [first, last, flags] = line.split(' ').map(hexadecimal).collect::<Option<Vec<_>>>()?[..] else {
            return None;
        };
        (flags & BAR_TYPE.0 == BAR_TYPE.1).then(|| last.checked_sub(first)?.checked_add(1))?
    };
    let total = resources.lines().take(BARS).filter_map(size).fold(0, u64::saturating_add);
    if total == 0 { 0 } else { total.checked_next_power_of_two().unwrap_or(0) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_the_64_bit_bars_count(bits in 26..44u32, noise in "[0-9a-fx ]{0,40}") {
            let bar = |size: u64, flags: u64| format!("{:#018x} {:#018x} {flags:#018x}\n", 1u64 << 50, (1 << 50) + size - 1);
            let bars = [bar(1 << 24, 0x40200), bar(1 << bits, 0x14220c), "0x0 0x0 0x0\n".repeat(3), bar(1 << 25, 0x14220c)];
            let of_virtual_functions = bar(1 << 45, 0x14220c);
            prop_assert_eq!(super::addressable_bytes(&(bars.concat() + &of_virtual_functions + &noise)), 2 << bits);
        }
    }
}
