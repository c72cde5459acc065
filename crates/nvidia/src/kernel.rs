//! What the kernel says of the driver and its GPUs, in `/proc` and `/sys`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, UNIX_EPOCH};

use crate::PciAddress;

/// These files are a few hundred bytes.
const MAX_FILE_BYTES: u64 = 64 << 10;
/// A GPU without persistence mode takes up to 3 s to wake, and may have to wait for another.
const DRIVER_READ_LIMIT: Duration = Duration::from_secs(10);
const CAPABILITIES: &str = "driver/nvidia/capabilities";

/// A character device's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceNumber {
    /// The driver's number.
    pub major: u32,
    /// The device's number within that driver.
    pub minor: u32,
}

/// What a capability file says of the node that grants it, `/dev/nvidia-caps/nvidia-cap<minor>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capability {
    /// The node's minor.
    pub minor: u32,
    /// Its permission bits.
    pub mode: u32,
}

impl Capability {
    /// The minors below this let their holder manage or watch every partition of the node.
    const FIRST_OF_AN_INSTANCE: u32 = 3;

    fn parse(text: &str) -> Option<Self> {
        let number = |key| field(text, key)?.parse().ok();
        let minor = number("DeviceFileMinor")
            .filter(|minor| (Self::FIRST_OF_AN_INSTANCE..1 << 20).contains(minor))?;
        Some(Self { minor, mode: number("DeviceFileMode").filter(|mode| *mode <= 0o777)? })
    }
}

/// The character majors in `/proc/devices`. Most are dynamic, and change when a module is reloaded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Majors(BTreeMap<String, u32>);

impl Majors {
    fn parse(text: &str) -> Self {
        let character = text.lines().skip_while(|line| *line != "Character devices:").skip(1);
        let entries = character.map_while(|line| {
            let (major, name) = line.trim().split_once(' ')?;
            Some((name.to_owned(), major.parse().ok()?))
        });
        Self(entries.filter(|(name, _)| name.starts_with("nvidia") || name == "gdrdrv").collect())
    }

    /// The major of the GPUs and of `nvidiactl`.
    pub fn gpu(&self) -> Option<u32> {
        self.named("nvidia").or(self.named("nvidia-frontend"))
    }

    /// The major of one of the driver's modules, such as `nvidia-uvm`.
    pub fn named(&self, name: &str) -> Option<u32> {
        self.0.get(name).copied()
    }
}

/// One file of `/proc/driver/nvidia/gpus`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BoundGpu {
    pub(crate) address: PciAddress,
    pub(crate) uuid: Option<String>,
    pub(crate) minor: Option<u32>,
}

/// A `/proc` and a `/sys`.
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

    /// Tells this boot from every other.
    pub fn boot_id(&self) -> Option<String> {
        read(&self.proc.join("sys/kernel/random/boot_id"))
    }

    /// The version of the loaded kernel module.
    pub fn module_version(&self) -> Option<String> {
        parse_module_version(&read(&self.proc.join("driver/nvidia/version"))?)
    }

    /// Tells this load of the kernel module from every other, of any boot.
    pub fn driver_load(&self) -> String {
        // sysfs does not reuse inode numbers, and other filesystems have a time of birth.
        let module = self.sys.join("module/nvidia").metadata().ok();
        let identity = module.map(|module| {
            let born = module.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            format!("{}.{}", module.ino(), born.unwrap_or_default().as_nanos())
        });
        [self.boot_id(), self.module_version(), identity].map(Option::unwrap_or_default).join(" ")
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

    /// Differs whenever the driver or its devices may have changed. It touches no GPU.
    pub fn fingerprint(&self) -> String {
        let drm: Vec<_> = self.bound_addresses().into_iter().map(|gpu| (gpu, self.drm_nodes(gpu))).collect();
        let gpus = numbered(&self.proc.join(CAPABILITIES), "gpu");
        let partitions: Vec<_> = gpus.into_iter().map(|gpu| (gpu, self.mig_instances(gpu))).collect();
        format!("{:?}", (self.driver_load(), self.majors(), drm, partitions, self.has_nvswitches()))
    }

    /// Whether the driver has taken an NVSwitch.
    pub fn has_nvswitches(&self) -> bool {
        !list(&self.proc.join("driver/nvidia-nvswitch/devices")).is_empty()
    }

    /// What it says of the driver and its GPUs, by paths that start with `proc` or `sys`. A link gives its target.
    pub fn files(&self) -> BTreeMap<String, String> {
        let in_proc = |name: String| Some((format!("proc/{name}"), read_from_driver(self.proc.join(&name))?));
        let (gpus, mut files) = (self.bound_addresses(), BTreeMap::new());
        let own = ["devices", "sys/kernel/osrelease", "driver/nvidia/version", "driver/nvidia/params"]
            .map(String::from);
        let of_gpus = gpus.iter().map(|address| format!("driver/nvidia/gpus/{address}/information"));
        files.extend(own.into_iter().chain(of_gpus).filter_map(in_proc));
        for minor in numbered(&self.proc.join(CAPABILITIES), "gpu") {
            for (instance, computes) in self.mig_instances(minor) {
                let paths = computes
                    .into_iter()
                    .map(Some)
                    .chain([None])
                    .map(|id| self.capability_file(minor, instance, id));
                files.extend(
                    paths.filter_map(|path| {
                        in_proc(path.strip_prefix(&self.proc).ok()?.display().to_string())
                    }),
                );
            }
        }
        for (device, address) in gpus.iter().map(|address| (self.pci_device(*address), address)) {
            let name = format!("sys/bus/pci/devices/{address}");
            let values = ["device", "class", "numa_node"]
                .map(|file| Some((format!("{name}/{file}"), read(&device.join(file))?)));
            files.extend(values.into_iter().flatten());
            files.extend(fs::read_link(device).map(|target| (name, target.display().to_string())));
        }
        files
    }

    /// Each compute instance's two capabilities, or what is wrong with a file, by its two IDs.
    pub(crate) fn mig_capabilities(
        &self,
        gpu_minor: u32,
    ) -> BTreeMap<(u32, u32), Result<[Capability; 2], String>> {
        let capability = |instance, compute| {
            let path = self.capability_file(gpu_minor, instance, compute);
            let parsed = read(&path).and_then(|text| Capability::parse(&text));
            parsed
                .ok_or_else(|| format!("{} has no usable DeviceFileMinor and DeviceFileMode", path.display()))
        };
        let both =
            |instance, compute| Ok([capability(instance, None)?, capability(instance, Some(compute))?]);
        let instances = self.mig_instances(gpu_minor).into_iter();
        instances
            .flat_map(|(id, computes)| {
                computes.into_iter().map(move |compute| ((id, compute), both(id, compute)))
            })
            .collect()
    }

    pub(crate) fn capability_file(&self, gpu_minor: u32, instance: u32, compute: Option<u32>) -> PathBuf {
        let below = compute.map(|id| format!("ci{id}/")).unwrap_or_default();
        self.proc.join(format!("{CAPABILITIES}/gpu{gpu_minor}/mig/gi{instance}/{below}access"))
    }

    /// Each GPU instance's ID, and those of its compute instances.
    fn mig_instances(&self, gpu_minor: u32) -> Vec<(u32, Vec<u32>)> {
        let mig = self.proc.join(format!("{CAPABILITIES}/gpu{gpu_minor}/mig"));
        numbered(&mig, "gi")
            .into_iter()
            .map(|id| (id, numbered(&mig.join(format!("gi{id}")), "ci")))
            .collect()
    }

    /// The device minor of each GPU. An unhealthy GPU costs some seconds, and is left out.
    pub fn bound_minors(&self) -> Vec<u32> {
        self.bound_gpus().filter_map(|gpu| gpu.minor).collect()
    }

    /// The address of the GPU with this UUID, found without NVML.
    pub fn address_of(&self, uuid: &str) -> Option<PciAddress> {
        self.bound_gpus().find(|gpu| gpu.uuid.as_deref() == Some(uuid)).map(|gpu| gpu.address)
    }

    pub(crate) fn bound_gpus(&self) -> impl Iterator<Item = BoundGpu> {
        self.bound_addresses().into_iter().map(|address| self.bound_gpu(address))
    }

    /// The GPUs that the driver has taken.
    pub fn bound_addresses(&self) -> Vec<PciAddress> {
        list(&self.proc.join("driver/nvidia/gpus")).iter().filter_map(|name| name.parse().ok()).collect()
    }

    /// NVIDIA's GPUs on the PCI bus, but for virtual functions and those that are kept for virtual machines.
    pub fn gpus_on_the_bus(&self) -> Vec<PciAddress> {
        let is_a_gpu = |address: &PciAddress| {
            let device = self.pci_device(*address);
            let is_passed_through = |driver: PathBuf| {
                driver.ends_with("pci-stub")
                    || driver.to_string_lossy().replace('_', "-").ends_with("vfio-pci")
            };
            read(&device.join("vendor")).is_some_and(|vendor| vendor == "0x10de")
                && read(&device.join("class")).is_some_and(|class| class.starts_with("0x03"))
                && fs::read_link(device.join("physfn")).is_err()
                && !fs::read_link(device.join("driver")).is_ok_and(is_passed_through)
        };
        let all = list(&self.sys.join("bus/pci/devices"));
        all.iter().filter_map(|name| name.parse().ok()).filter(is_a_gpu).collect()
    }

    pub(crate) fn bound_gpu(&self, address: PciAddress) -> BoundGpu {
        let text = read_from_driver(self.proc.join(format!("driver/nvidia/gpus/{address}/information")))
            .unwrap_or_default();
        let uuid = field(&text, "GPU UUID").map(str::to_owned);
        BoundGpu { address, uuid, minor: field(&text, "Device Minor").and_then(|minor| minor.parse().ok()) }
    }

    /// The root complex, such as `pci0000:00`.
    pub(crate) fn pcie_root(&self, address: PciAddress) -> Option<String> {
        let target = fs::read_link(self.pci_device(address)).ok()?;
        let mut below_devices = target.iter().skip_while(|name| *name != "devices").skip(1);
        let root = below_devices.next()?.to_str()?;
        (root.starts_with("pci") && target.ends_with(address.to_string())).then(|| root.into())
    }

    /// `None` where the kernel says -1.
    pub(crate) fn numa_node(&self, address: PciAddress) -> Option<u32> {
        read(&self.pci_device(address).join("numa_node"))?.parse().ok()
    }

    /// The GPU's `cardN` and `renderDN`, which exist only with the `nvidia-drm` module.
    pub fn drm_nodes(&self, address: PciAddress) -> Vec<(String, DeviceNumber)> {
        let directory = self.pci_device(address).join("drm");
        let names = list(&directory)
            .into_iter()
            .filter(|name| name.starts_with("card") || name.starts_with("renderD"));
        let with_number = |name: String| {
            let numbers = read(&directory.join(&name).join("dev"))?;
            let (major, minor) = numbers.split_once(':')?;
            Some((name, DeviceNumber { major: major.parse().ok()?, minor: minor.parse().ok()? }))
        };
        names.filter_map(with_number).collect()
    }

    fn pci_device(&self, address: PciAddress) -> PathBuf {
        self.sys.join(format!("bus/pci/devices/{address}"))
    }
}

/// The open and the proprietary module put the version in different columns.
fn parse_module_version(text: &str) -> Option<String> {
    let is_version =
        |word: &&str| word.contains('.') && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    field(text, "NVRM version")?.split_whitespace().find(is_version).map(str::to_owned)
}

/// The value of a `Key: value` line.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

fn read(path: &Path) -> Option<String> {
    let mut bytes = Vec::with_capacity(2048);
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_end().into())
}

/// Reads a file for which the driver asks the GPU, and gives up if that takes long. A file whose last
/// read is still stuck is not tried again, so threads don't pile up.
fn read_from_driver(path: PathBuf) -> Option<String> {
    static UNDER_WAY: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let under_way = || UNDER_WAY.lock().unwrap_or_else(PoisonError::into_inner);
    under_way().insert(path.clone()).then_some(())?;
    let (answer, answered) = mpsc::channel();
    std::thread::spawn(move || {
        let text = read(&path);
        under_way().remove(&path);
        answer.send(text)
    });
    answered.recv_timeout(DRIVER_READ_LIMIT).ok()?
}

fn list(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// The numbers of the names in a directory that are `prefix` and a number.
fn numbered(directory: &Path, prefix: &str) -> Vec<u32> {
    list(directory).iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_version_is_found_in_both_modules_wording() {
        let gcc = "GCC version:  gcc version 12.2.0 (Debian 12.2.0-14)";
        let closed =
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.216.03  Fri Oct 25 22:43:06 UTC 2024";
        let open =
            "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.95.05  Release Build  (a@b)  Tue";
        assert_eq!(parse_module_version(&format!("{closed}\n{gcc}")).unwrap(), "535.216.03");
        assert_eq!(parse_module_version(&format!("{open}\n{gcc}")).unwrap(), "580.95.05");
        assert_eq!(parse_module_version(gcc), None);
    }

    #[test]
    fn majors_are_whole_names_of_the_character_section() {
        let text = "Character devices:\n  1 mem\n195 nvidia-frontend\n508 nvidia-uvm-x\n\nBlock devices:\n259 nvidia-uvm";
        let majors = Majors::parse(text);
        assert_eq!((majors.gpu(), majors.named("nvidia-uvm")), (Some(195), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_major_is_found_whatever_follows(major: u32, noise in "(?s).{0,80}") {
            let majors = Majors::parse(&format!("Character devices:\n{major:3} nvidia-uvm\n\n{noise}"));
            prop_assert_eq!(majors.named("nvidia-uvm"), Some(major));
        }

        #[test]
        fn a_capability_is_an_instances_or_refused(minor in "-?[0-9x]{0,8}", mode in "[0-9]{0,4}") {
            if let Some(found) = Capability::parse(&format!("DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\n")) {
                prop_assert_eq!((Ok(found.minor), Ok(found.mode)), (minor.parse(), mode.parse()));
                prop_assert!(found.minor > 2 && found.mode <= 0o777);
            }
        }

        #[test]
        fn a_module_version_is_only_digits_and_dots(noise in "[0-9a. \t\né]{0,30}") {
            let version = parse_module_version(&format!("NVRM version:{noise}")).unwrap_or_default();
            prop_assert!(version.chars().all(|c| c.is_ascii_digit() || c == '.'));
        }

        #[test]
        fn nvml_spells_the_same_pci_address(domain in 0..0x2_0000u32, bus: u8, device in 0..32u8, noise in ".{1,12}") {
            let address: PciAddress = format!("{domain:08X}:{bus:02X}:{device:02X}.0").parse().unwrap();
            prop_assert_eq!(address.to_string(), format!("{domain:04x}:{bus:02x}:{device:02x}.0"));
            let followed = format!("{address}.{noise}");
            prop_assert!(followed.parse::<PciAddress>().is_err());
        }
    }
}
