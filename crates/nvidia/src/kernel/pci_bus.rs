//! The PCI devices in sysfs. Reading them needs no NVIDIA driver and wakes no GPU.

use std::fs;
use std::path::{Path, PathBuf};

use super::text_files::{list, read};
use crate::types::{DeviceNumber, PciAddress, PciDriver, PciGpu};

const NVIDIA_VENDOR: &str = "0x10de";
/// The PCI base class of VGA and 3D controllers. NVSwitches and audio functions have other classes.
const DISPLAY_CLASS: &str = "0x03";

/// The directory `/sys/bus/pci/devices`.
pub(crate) struct PciBus(PathBuf);

impl PciBus {
    pub(super) fn new(sys: &Path) -> Self {
        Self(sys.join("bus/pci/devices"))
    }

    /// NVIDIA's GPUs, each with its driver. SR-IOV virtual functions are not listed.
    pub(crate) fn gpus(&self) -> Vec<PciGpu> {
        let is_a_gpu = |address: &PciAddress| {
            let device = self.device(*address);
            read(&device.join("vendor")).is_some_and(|vendor| vendor == NVIDIA_VENDOR)
                && read(&device.join("class")).is_some_and(|class| class.starts_with(DISPLAY_CLASS))
                && fs::read_link(device.join("physfn")).is_err()
        };
        let addresses = list(&self.0).into_iter().filter_map(|name| name.parse().ok());
        addresses.filter(is_a_gpu).map(|address| PciGpu { address, driver: self.driver(address) }).collect()
    }

    pub(super) fn driver(&self, address: PciAddress) -> Option<PciDriver> {
        let target = fs::read_link(self.device(address).join("driver")).ok()?;
        Some(PciDriver::named(&target.file_name()?.to_string_lossy()))
    }

    /// The root complex, such as `pci0000:00`.
    pub(crate) fn pcie_root(&self, address: PciAddress) -> Option<String> {
        let target = fs::read_link(self.device(address)).ok()?;
        let mut below_devices = target.iter().skip_while(|name| *name != "devices").skip(1);
        let root = below_devices.next()?.to_str()?;
        (root.starts_with("pci") && target.ends_with(address.to_string())).then(|| root.into())
    }

    /// `None` if sysfs reports -1, which means no NUMA affinity.
    pub(crate) fn numa_node(&self, address: PciAddress) -> Option<u32> {
        read(&self.device(address).join("numa_node"))?.parse().ok()
    }

    pub(super) fn drm_nodes(&self, address: PciAddress) -> Vec<(String, DeviceNumber)> {
        let directory = self.device(address).join("drm");
        let names = list(&directory)
            .into_iter()
            .filter(|name| name.starts_with("card") || name.starts_with("renderD"));
        names.filter_map(|name| device_number(&directory.join(&name)).map(|number| (name, number))).collect()
    }

    /// The device's attributes and the target of its link, for a bug report. The keys start with `sys`.
    pub(super) fn files(&self, address: PciAddress) -> Vec<(String, String)> {
        let (device, name) = (self.device(address), format!("sys/bus/pci/devices/{address}"));
        let values = ["device", "class", "numa_node"]
            .map(|file| Some((format!("{name}/{file}"), read(&device.join(file))?)));
        let link = fs::read_link(device).map(|target| (name, target.display().to_string()));
        values.into_iter().flatten().chain(link).collect()
    }

    pub(super) fn device(&self, address: PciAddress) -> PathBuf {
        self.0.join(address.to_string())
    }
}

/// The numbers of the character device that has this directory in sysfs.
pub(super) fn device_number(directory: &Path) -> Option<DeviceNumber> {
    let numbers = read(&directory.join("dev"))?;
    let (major, minor) = numbers.split_once(':')?;
    Some(DeviceNumber { major: major.parse().ok()?, minor: minor.parse().ok()? })
}
