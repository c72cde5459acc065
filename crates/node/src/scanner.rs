//! Takes a look at the node, and tells when that is out of date.

use std::path::{Path, PathBuf};
use std::time::Instant;

use driver_volume::{Root, Stamp, Store, StoreError};
use model::devices::Holdings;
use nvidia::Nvml;

use crate::device_nodes::{DeviceNodes, ExtraModule};
use crate::exclusions::Exclusions;
use crate::host::{Host, HostSocket};
use crate::snapshot::{HostFile, NVML_LIBRARY, NodeSnapshot};
use crate::unavailable::Unavailable;
use crate::{fabric, host_dev, uvm, volume};

/// The hook's name in the volume root. A pod of an earlier release, which overlaps in a rollout, keeps
/// installing its own as `gpu-dra-hook`, and that one would not put staged mounts in place.
pub const HOOK_FILE: &str = "gpu-dra-setup-hook";

/// The outcome of one look.
pub struct Scan {
    pub node: Result<NodeSnapshot, Unavailable>,
    /// What is amiss without costing the whole node.
    pub warnings: Vec<String>,
    pub freshness: Freshness,
}

/// Tells, for a `stat` of each of its files, whether a look is out of date.
pub struct Freshness {
    files: Stamp,
    kernel: String,
    /// Only its absence counts, or two releases would overwrite each other's for a whole rollout.
    hook: Option<PathBuf>,
}

/// The hook that came with this binary.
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
            exclusions: Exclusions::default(),
        })
    }

    pub fn store_directory(&self) -> PathBuf {
        self.volume_root.join("volumes")
    }

    /// Returns its path. A claim's spec may name it before any driver is found.
    pub fn install_hook(&self) -> Result<PathBuf, StoreError> {
        let hook = self.volume_root.join(HOOK_FILE);
        driver_volume::install_program(&self.hook_source, &hook).map(|()| hook)
    }

    pub fn is_fresh(&self, scan: &Freshness) -> bool {
        scan.files.is_current()
            && scan.hook.as_deref().is_none_or(Path::exists)
            && scan.kernel == self.host.kernel().fingerprint()
    }

    /// Has later looks leave these GPUs out and unopened. Each is a UUID or a PCI address.
    pub fn exclude(&mut self, gpus: &[String]) {
        self.exclusions.entries = gpus.into();
    }

    /// The exclusions that match no GPU that this node is known to have.
    pub fn unmatched_exclusions(&self) -> Vec<&str> {
        self.exclusions.strays()
    }

    /// Looks at the node, and makes what containers need of it. This can take a minute.
    pub fn scan(&mut self) -> Scan {
        // Taken first, so that a change during the look makes it stale.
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
        let (seen_at, kernel) = (Instant::now(), self.host.kernel());
        let driver_load = kernel.driver_load();
        let mut found = self.host.search().find();
        if let Err(not_found) = &mut found {
            // The path inside the pod means nothing to whoever has to mend it.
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
                uvm::load(&self.host.driver_root, modprobe.as_deref()).map_err(Unavailable::NoUvm)?;
                DeviceNodes::find(&kernel.majors(), &dev)?
            }
            other => other?,
        };
        for module in &self.host.extra_device_nodes {
            warnings.extend(device_nodes.add(*module, &kernel).err());
        }
        let host_files = self.host_files(files);
        let node = NodeSnapshot {
            seen_at,
            driver_load,
            unresponsive: Vec::new(),
            boot_id: kernel.boot_id().unwrap_or_default(),
            unregistered: fabric::unregistered(&inventory, &self.host, files),
            inventory,
            holdings: Holdings::default(),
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

    /// A mount with no source would stop every container, so a file counts only while it exists.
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
            // A mount shows a directory's changes by itself, and udev's has one for each new pod.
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
