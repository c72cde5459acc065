//! What `/proc`, `/sys` and the kernel log report about the driver and its GPUs.

mod capabilities;
mod log;
mod majors;
mod pci_bus;
mod text_files;
mod version;
mod vfio;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use self::capabilities::CapabilityFiles;
pub use self::log::{KernelLog, Logged};
pub use self::majors::Majors;
use self::pci_bus::PciBus;
use self::text_files::{field, list, read, read_constant, read_from_driver};
use self::version::parse_module_version;
use crate::types::{Capability, DeviceNumber, PciAddress};

const VERSION: &str = "driver/nvidia/version";

/// A GPU as `/proc/driver/nvidia/gpus` describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BoundGpu {
    /// Its place on the PCI bus.
    pub address: PciAddress,
    /// `None` until something has opened the GPU.
    pub uuid: Option<String>,
    /// The `N` of its `/dev/nvidiaN`.
    pub minor: Option<u32>,
}

/// Reads a host's `/proc` and `/sys`.
#[derive(Clone, Debug)]
pub struct Kernel {
    proc: PathBuf,
    sys: PathBuf,
}

impl Kernel {
    /// The kernel whose `/proc` and `/sys` are at these paths.
    pub fn new(proc: impl Into<PathBuf>, sys: impl Into<PathBuf>) -> Self {
        Self { proc: proc.into(), sys: sys.into() }
    }

    /// An ID that is unique to this boot.
    pub fn boot_id(&self) -> Option<String> {
        read_constant(self.proc.join("sys/kernel/random/boot_id"), "")
    }

    /// The version of the loaded kernel module.
    pub fn module_version(&self) -> Option<String> {
        parse_module_version(&read(&self.proc.join(VERSION))?)
    }

    /// An ID that changes whenever the kernel module is reloaded or the node reboots.
    pub fn driver_load(&self) -> String {
        // sysfs does not reuse inode numbers. On other filesystems the creation time tells two loads apart.
        let module = self.sys.join("module/nvidia").metadata().ok();
        let identity = module.map(|module| {
            let born = module.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            format!("{}.{}", module.ino(), born.unwrap_or_default().as_nanos())
        });
        let version = match &identity {
            Some(identity) => {
                read_constant(self.proc.join(VERSION), identity).as_deref().and_then(parse_module_version)
            }
            None => self.module_version(),
        };
        [self.boot_id(), version, identity].map(Option::unwrap_or_default).join(" ")
    }

    /// The capability that `nvidia-imex` needs. `None` if the driver has no IMEX support.
    pub fn imex_capability(&self) -> Option<Capability> {
        CapabilityFiles::new(&self.proc).imex_management()
    }

    /// The driver's character majors.
    pub fn majors(&self) -> Majors {
        Majors::parse(&read(&self.proc.join("devices")).unwrap_or_default())
    }

    /// One of the module's numeric parameters, such as `DeviceFileMode`.
    pub fn parameter(&self, name: &str) -> Option<u32> {
        field(&read(&self.proc.join("driver/nvidia/params"))?, name)?.parse().ok()
    }

    /// A numeric parameter of another module.
    pub fn module_parameter(&self, module: &str, name: &str) -> Option<u32> {
        read(&self.sys.join(format!("module/{module}/parameters/{name}")))?.parse().ok()
    }

    /// The extra directory in which the kernel looks for firmware.
    pub fn firmware_directory(&self) -> Option<PathBuf> {
        read(&self.sys.join("module/firmware_class/parameters/path"))
            .filter(|path| !path.is_empty())
            .map(PathBuf::from)
    }

    /// A value that changes whenever the driver or its devices may have changed. Reading it wakes no GPU.
    pub fn fingerprint(&self) -> String {
        let drm: Vec<_> = self.bound_addresses().into_iter().map(|gpu| (gpu, self.drm_nodes(gpu))).collect();
        let partitions = self.capability_files().all_instances();
        format!("{:?}", (self.driver_load(), self.majors(), drm, partitions, self.has_nvswitches()))
    }

    /// Whether an NVSwitch is bound to the driver.
    pub fn has_nvswitches(&self) -> bool {
        !list(&self.proc.join("driver/nvidia-nvswitch/devices")).is_empty()
    }

    /// The files about the driver and its GPUs, for a bug report. Each key starts with `proc` or `sys`, and a
    /// symlink's value is its target.
    pub fn files(&self) -> BTreeMap<String, String> {
        let in_proc = |name: String| Some((format!("proc/{name}"), read_from_driver(self.proc.join(&name))?));
        let (gpus, mut files) = (self.bound_addresses(), BTreeMap::new());
        let own = ["devices", "sys/kernel/osrelease", "driver/nvidia/version", "driver/nvidia/params"]
            .map(String::from);
        let of_gpus = gpus.iter().map(|address| format!("driver/nvidia/gpus/{address}/information"));
        files.extend(own.into_iter().chain(of_gpus).filter_map(in_proc));
        let capabilities = self.capability_files().all_paths().into_iter();
        files.extend(
            capabilities
                .filter_map(|path| in_proc(path.strip_prefix(&self.proc).ok()?.display().to_string())),
        );
        files.extend(gpus.iter().flat_map(|address| self.pci_bus().files(*address)));
        files
    }

    /// The device minor of each GPU. A GPU that does not respond delays the call by some seconds and is
    /// omitted.
    pub fn bound_minors(&self) -> Vec<u32> {
        self.bound_gpus().filter_map(|gpu| gpu.minor).collect()
    }

    /// What the driver says about each of its GPUs. Asking wakes them.
    pub fn bound_gpus(&self) -> impl Iterator<Item = BoundGpu> {
        self.bound_addresses().into_iter().map(|address| self.bound_gpu(address))
    }

    /// The GPUs that are bound to the `nvidia` driver.
    pub fn bound_addresses(&self) -> Vec<PciAddress> {
        list(&self.proc.join("driver/nvidia/gpus")).iter().filter_map(|name| name.parse().ok()).collect()
    }

    pub(crate) fn bound_gpu(&self, address: PciAddress) -> BoundGpu {
        let text = read_from_driver(self.proc.join(format!("driver/nvidia/gpus/{address}/information")))
            .unwrap_or_default();
        let uuid = field(&text, "GPU UUID").map(str::to_owned);
        BoundGpu { address, uuid, minor: field(&text, "Device Minor").and_then(|minor| minor.parse().ok()) }
    }

    /// The GPU's `cardN` and `renderDN` nodes, which exist only with the `nvidia-drm` module.
    pub fn drm_nodes(&self, address: PciAddress) -> Vec<(String, DeviceNumber)> {
        self.pci_bus().drm_nodes(address)
    }

    pub(crate) fn pci_bus(&self) -> PciBus {
        PciBus::new(&self.sys)
    }

    pub(crate) fn capability_files(&self) -> CapabilityFiles {
        CapabilityFiles::new(&self.proc)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_that_cannot_be_read_looks_like_neither_a_reboot_nor_a_reload() {
        let root = tempfile::tempdir().unwrap();
        let (kernel, path) = (Kernel::new(root.path(), root.path()), |name| root.path().join(name));
        let version =
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024";
        let files =
            [("sys/kernel/random/boot_id", "boot"), (VERSION, version), ("module/nvidia/initstate", "")];
        for (name, text) in files {
            fs::create_dir_all(path(name).parent().unwrap())
                .and_then(|()| fs::write(path(name), text))
                .unwrap();
        }
        let load = kernel.driver_load();
        assert!(load.starts_with("boot 550.54.15 "), "{load}");

        files.iter().for_each(|(name, _)| fs::remove_file(path(name)).unwrap());
        assert_eq!((kernel.boot_id().as_deref(), kernel.driver_load()), (Some("boot"), load));
        fs::remove_dir(path("module/nvidia")).unwrap();
        assert_eq!(kernel.driver_load(), "boot  ");
    }
}
