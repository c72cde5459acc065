//! Scans the node, and detects when a scan is out of date.

use std::path::{Path, PathBuf};
use std::time::Instant;

use driver_volume::{Root, Stamp, Store, StoreError};
use model::devices::Holdings;
use nvidia::{Nvml, PciAddress};

use crate::device_nodes::{DeviceNodes, ExtraModule};
use crate::exclusions::Exclusions;
use crate::host::{Host, HostSocket};
use crate::snapshot::{HostFile, NVML_LIBRARY, NodeSnapshot};
use crate::unavailable::Unavailable;
use crate::{fabric, host_dev, in_root, volume};

/// The hook's file name in the volume root. It is not `gpu-dra-hook`, because during a rollout an earlier release's pod
/// keeps installing its own hook under that name, and that hook does not put staged mounts in place.
pub const HOOK_FILE: &str = "gpu-dra-setup-hook";

/// The directory of the library volumes, in the volume root.
pub const VOLUMES: &str = "volumes";
/// The directory of the MPS daemons, in the volume root.
pub const MPS_DAEMONS: &str = "mps-daemons";

/// The outcome of one scan.
pub struct Scan {
    pub node: Result<NodeSnapshot, Unavailable>,
    /// Problems that don't make the whole node unavailable.
    pub warnings: Vec<String>,
    pub freshness: Freshness,
}

/// The state needed to tell whether a scan is out of date, at the cost of one `stat` per file.
pub struct Freshness {
    files: Stamp,
    kernel: String,
    /// Only a missing hook makes the scan stale. Otherwise two releases would keep overwriting each other's hook during
    /// a rollout.
    hook: Option<PathBuf>,
}

/// The path of the hook program that is shipped beside this binary.
pub fn hook_source() -> Result<PathBuf, String> {
    let program =
        std::env::current_exe().map_err(|cause| format!("cannot find this program's file: {cause}"))?;
    let hook = program.with_file_name(hook::PROGRAM);
    if hook.is_file() {
        Ok(hook)
    } else {
        Err(format!("{} is missing; install it beside gpu-dra", hook.display()))
    }
}

pub struct Scanner {
    host: Host,
    volume_root: PathBuf,
    hook_source: PathBuf,
    nvml: Nvml,
    exclusions: Exclusions,
}

impl Scanner {
    /// The volumes and the hook go into `volume_root`, which must have the same path on the host.
    pub fn new(host: &Host, volume_root: &Path, nvml: Nvml) -> Result<Self, String> {
        Ok(Self {
            host: host.clone(),
            volume_root: volume_root.into(),
            hook_source: hook_source()?,
            nvml,
            exclusions: Exclusions::on(host),
        })
    }

    pub fn store_directory(&self) -> PathBuf {
        self.volume_root.join(VOLUMES)
    }

    /// Installs the hook and returns its path. A claim's spec may refer to the hook before any driver is found.
    pub fn install_hook(&self) -> Result<PathBuf, StoreError> {
        let hook = self.volume_root.join(HOOK_FILE);
        driver_volume::install_program(&self.hook_source, &hook).map(|()| hook)
    }

    pub fn is_fresh(&self, scan: &Freshness) -> bool {
        scan.files.is_current()
            && scan.hook.as_deref().is_none_or(Path::exists)
            && scan.kernel == self.host.kernel().fingerprint()
    }

    /// Makes later scans skip these GPUs without opening them.
    pub fn exclude(&mut self, gpus: &[String]) {
        self.exclusions.entries = gpus.into();
    }

    /// Makes later scans skip the GPUs that are on their way to or from VFIO, since opening one would hold that up.
    pub fn leave_closed(&mut self, gpus: Vec<PciAddress>) {
        self.exclusions.passed_through = gpus;
    }

    pub fn excluded_addresses(&self) -> Vec<PciAddress> {
        self.exclusions.addresses()
    }

    /// The exclusions that match no GPU that this node is known to have.
    pub fn unmatched_exclusions(&self) -> Vec<&str> {
        self.exclusions.unmatched()
    }

    /// Scans the node, and creates the library volume, hook and device nodes that containers need. This can take a
    /// minute.
    pub fn scan(&mut self) -> Scan {
        // Take the fingerprint first, so that a change during the scan makes the result stale.
        let kernel = self.host.kernel().fingerprint();
        let (mut files, mut warnings) = (Stamp::default(), Vec::new());
        let node = self.assemble(&mut files, &mut warnings);
        let hook = node.as_ref().ok().map(|node| node.hook.clone());
        Scan { node, warnings, freshness: Freshness { files, kernel, hook } }
    }

    fn assemble(
        &mut self,
        files: &mut Stamp,
        warnings: &mut Vec<String>,
    ) -> Result<NodeSnapshot, Unavailable> {
        let (scanned_at, kernel) = (Instant::now(), self.host.kernel());
        let driver_load = kernel.driver_load();
        let mut found = self.host.search().find();
        if let Err(not_found) = &mut found {
            // Report the host's path, because the path inside the pod does not help the operator.
            not_found.root = self.host.host_driver_root.clone();
        }
        files.clone_from(found.as_ref().map_or_else(|not_found| &not_found.stamp, |driver| driver.stamp()));
        let modprobe = found.as_ref().ok().and_then(|driver| driver.host_program("nvidia-modprobe"));

        driver_volume::allow_execution(
            &self.volume_root,
            Some(&self.host.through_host_root(&self.volume_root)),
        )?;
        let volume = volume::choose(found, &Store::open(self.store_directory())?, warnings)?;
        ["", "bin", "lib", "lib64"].iter().for_each(|directory| files.add(volume.path().join(directory)));
        let hook = self.install_hook()?;

        warnings.extend(host_dev::complete_own().err());
        let library = volume.path().join(NVML_LIBRARY);
        let (nvml, inventory) = self
            .exclusions
            .discover(&self.nvml, &library, &kernel)
            .map_err(|e| Unavailable::Nvml(library, e))?;
        warnings.extend(inventory.problems.iter().cloned());
        warnings.extend(inventory.gpus.is_empty().then(|| "NVML shows no usable GPU".into()));

        let (dev, to_host) = self.host.dev_directory();
        let mut device_nodes = match DeviceNodes::find(&kernel.majors(), &dev) {
            Err(Unavailable::NoUvm(_)) => {
                // On a host the first CUDA program loads the module, but one in a container can't.
                let load =
                    |modprobe: PathBuf| in_root::run(&self.host.driver_root, &modprobe, &["-u", "-c=0"]);
                let loaded = modprobe.ok_or("the driver has no nvidia-modprobe".into()).and_then(load);
                loaded.map_err(Unavailable::NoUvm)?;
                DeviceNodes::find(&kernel.majors(), &dev)?
            }
            other => other?,
        };
        for module in &self.host.extra_device_nodes {
            warnings.extend(device_nodes.add(*module, &kernel).err());
        }
        let host_files = self.host_files(files);
        let node = NodeSnapshot {
            scanned_at,
            driver_load,
            unresponsive: Vec::new(),
            excluded: self.exclusions.addresses(),
            foreign: self.exclusions.foreign().into(),
            boot_id: kernel.boot_id().unwrap_or_default(),
            unregistered: fabric::unregistered(&inventory, &self.host, files),
            inventory,
            holdings: Holdings::default(),
            restores: Default::default(),
            nvml,
            volume,
            hook,
            device_nodes,
            host_files,
            to_host,
            host_dev: self.host.through_host_root("/dev".as_ref()),
        };
        warnings.extend(node.complete_host_dev(&node.all_device_nodes()));
        Ok(node)
    }

    /// The host files to mount into containers. Only existing files are listed, because a mount without a source would
    /// keep every container from starting.
    fn host_files(&self, files: &mut Stamp) -> Vec<HostFile> {
        let sockets = self.host.host_sockets.iter().map(|daemon| match daemon {
            HostSocket::Persistenced => ("/var/run/nvidia-persistenced/socket", true),
            HostSocket::Fabricmanager => ("/var/run/nvidia-fabricmanager/socket", true),
        });
        // cuFile finds the disks in udev's database.
        let has_gds = self.host.extra_device_nodes.contains(&ExtraModule::Gds);
        let for_gds = [("/run/udev", false), ("/etc/cufile.json", false)].into_iter().filter(|_| has_gds);
        let root = self.host.driver_root.clone();
        let find = |(place, is_socket): (&'static str, bool)| {
            let usual = place.strip_prefix("/var").unwrap_or(place);
            // Don't watch directories: a bind mount shows their changes anyway, and udev's changes with each new pod.
            let mut watch = |path: &Path| (!path.is_dir()).then(|| files.add(path));
            watch(&root.join(&usual[1..]));
            let inside = Root::open(&root).ok()?;
            let found = inside.resolve(usual).or_else(|_| inside.resolve(place)).ok()?;
            let seen_at = root.join(found.path().strip_prefix("/").ok()?);
            watch(&seen_at);
            Some(HostFile { seen_at, place, is_socket })
        };
        sockets.chain(for_gds).filter_map(find).collect()
    }
}
