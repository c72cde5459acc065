//! One look at the whole node: its driver, GPUs and device nodes.
//!
//! A late driver, an upgrade and a lost GPU are all one case: the look goes stale, and another is taken.

mod device_nodes;
mod exclusions;
mod host_dev;
mod uvm;
mod volume;

use std::path::{Path, PathBuf};
use std::time::Instant;

pub use device_nodes::{DeviceNode, DeviceNodes, number_of};
use driver_volume::{Root, Stamp, Store, StoreError, Volume};
use nvidia::{Gpu, Inventory, Nvml, NvmlError};
pub use uvm::exec_in_root;

pub use self::exclusions::Exclusions;
use crate::cli::{HostSocket, NodeOptions};
use crate::devices::{Catalogue, Holdings};

/// This binary, even after its file was replaced.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// NVML's path in a volume.
pub const NVML_LIBRARY: &str = "lib64/libnvidia-ml.so.1";

/// Why the node has no GPU to offer.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error(
        "{0}\nIf the driver is installed elsewhere, set --nvidia-driver-root (Helm: nvidiaDriverRoot) or \
         --driver-search-path"
    )]
    NoDriver(Box<driver_volume::NotFound>),
    #[error(
        "the loaded kernel module is version {loaded}, but the driver's files are {installed}, and no copy of \
         {loaded} is saved; reload the module, or install the matching files"
    )]
    Mismatch { loaded: String, installed: String },
    #[error("the driver has no libcuda; install the package that has it")]
    NoCuda,
    #[error("the library volume: {0}")]
    Volume(#[from] StoreError),
    #[error("NVML at {0}: {1}")]
    Nvml(PathBuf, NvmlError),
    #[error("CUDA needs the nvidia-uvm module, which is not loaded: {0}. Run `modprobe nvidia-uvm` at boot")]
    NoUvm(String),
    #[error("cannot find the numbers of /dev/nvidiactl: /proc/devices lists no driver, and {0} is no device")]
    NoControlNode(PathBuf),
}

/// A node that can hand out GPUs.
#[derive(Debug)]
pub struct Node {
    /// When the look began.
    pub seen_at: Instant,
    pub boot_id: String,
    pub driver_load: String,
    pub inventory: Inventory,
    /// The GPUs that did not answer, as an earlier look saw them. Only the plugin remembers that.
    pub unresponsive: Vec<Gpu>,
    /// Empty until the plugin has read its records.
    pub holdings: Holdings,
    pub nvml: Nvml,
    pub volume: Volume,
    pub hook: PathBuf,
    pub device_nodes: DeviceNodes,
    /// The host daemons' sockets: where this process sees each, and where a container gets it.
    pub sockets: Vec<(PathBuf, PathBuf)>,
    /// From this process's paths to the host's.
    pub to_host: cdi::RootTransform,
    /// Where this process sees the host's `/dev`.
    pub host_dev: PathBuf,
}

impl Node {
    pub fn catalogue(&self) -> Catalogue<'_> {
        Catalogue { inventory: &self.inventory, holdings: &self.holdings }
    }

    /// A container keeps the volume that it starts with, so none may start while an install is half done.
    pub fn check_has_cuda(&self) -> Result<(), Unavailable> {
        self.volume
            .manifest()
            .items
            .contains_key("lib64/libcuda.so.1")
            .then_some(())
            .ok_or(Unavailable::NoCuda)
    }

    /// Gives the host these nodes. Most containers do without, so a failure is only worth a warning.
    pub fn complete_host_dev(&self, nodes: &[DeviceNode]) -> Option<String> {
        host_dev::complete_hosts(&self.host_dev, nodes).err()
    }

    /// Makes a node that the driver never does, under the dev root and in the host's `/dev`.
    pub fn make_in_dev_root(&self, node: &DeviceNode, kernel: &nvidia::Kernel) -> Option<String> {
        let made = host_dev::make(&self.device_nodes.directory, node, kernel);
        let failure =
            made.err().map(|cause| format!("cannot make {} under the dev root: {cause}", node.name));
        failure.or(self.complete_host_dev(std::slice::from_ref(node)))
    }

    fn all_device_nodes(&self) -> Vec<DeviceNode> {
        let (nodes, gpus) = (&self.device_nodes, self.inventory.gpus.iter());
        let capabilities = gpus
            .clone()
            .flat_map(|gpu| &gpu.partitions)
            .flat_map(|p| nodes.of_partition(p).unwrap_or_default());
        nodes.control.iter().cloned().chain(gpus.map(|gpu| nodes.parent(gpu))).chain(capabilities).collect()
    }
}

/// The outcome of one look.
pub struct Look {
    pub node: Result<Node, Unavailable>,
    /// What is amiss without costing the whole node.
    pub warnings: Vec<String>,
    pub freshness: Freshness,
}

/// Tells, for a few dozen system calls, whether a look is out of date.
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
    options: NodeOptions,
    volume_root: PathBuf,
    hook_source: PathBuf,
    nvml: Nvml,
    exclusions: Exclusions,
}

impl Scanner {
    /// The volumes and the hook go into `volume_root`, which must have the same path on the host.
    pub fn new(options: &NodeOptions, volume_root: &Path, nvml: Nvml) -> Result<Self, String> {
        Ok(Self {
            options: options.clone(),
            volume_root: volume_root.into(),
            hook_source: hook_source()?,
            nvml,
            exclusions: Exclusions::default(),
        })
    }

    pub fn store_directory(&self) -> PathBuf {
        self.volume_root.join("volumes")
    }

    pub fn is_fresh(&self, look: &Freshness) -> bool {
        look.files.is_current()
            && look.hook.as_deref().is_none_or(Path::exists)
            && look.kernel == self.options.kernel().fingerprint()
    }

    /// Has later looks leave these GPUs out and unopened. Each is a UUID or a PCI address.
    pub fn exclude(&mut self, gpus: &[String]) {
        self.exclusions.entries = gpus.into();
    }

    /// The exclusions that match no GPU that this node is known to have.
    pub fn stray_exclusions(&self) -> Vec<&str> {
        self.exclusions.strays()
    }

    /// Looks at the node, and makes what containers need of it. This can take a minute.
    pub fn look(&mut self) -> Look {
        // Taken first, so that a change during the look makes it stale.
        let kernel = self.options.kernel().fingerprint();
        let (mut files, mut warnings) = (Stamp::default(), Vec::new());
        let node = self.assemble(&mut files, &mut warnings);
        let hook = node.as_ref().ok().map(|node| node.hook.clone());
        Look { node, warnings, freshness: Freshness { files, kernel, hook } }
    }

    fn assemble(&mut self, files: &mut Stamp, warnings: &mut Vec<String>) -> Result<Node, Unavailable> {
        let (seen_at, kernel) = (Instant::now(), self.options.kernel());
        let driver_load = kernel.driver_load();
        let found = self.options.search().find();
        files.clone_from(found.as_ref().map_or_else(|not_found| &not_found.stamp, |driver| driver.stamp()));
        let modprobe = found.as_ref().ok().and_then(|driver| driver.host_program("nvidia-modprobe"));

        driver_volume::allow_execution(
            &self.volume_root,
            Some(&self.options.through_host_root(&self.volume_root)),
        )?;
        let volume = volume::choose(found, &Store::open(self.store_directory())?, warnings)?;
        ["", "bin", "lib", "lib64"].iter().for_each(|directory| files.add(volume.path().join(directory)));
        let hook = self.volume_root.join(hook::PROGRAM);
        driver_volume::install_program(&self.hook_source, &hook)?;

        warnings.extend(host_dev::complete_own().err());
        let library = volume.path().join(NVML_LIBRARY);
        let (nvml, inventory) = self
            .exclusions
            .discover(&self.nvml, &library, &kernel)
            .map_err(|e| Unavailable::Nvml(library, e))?;
        warnings.extend(inventory.problems.iter().cloned());
        warnings.extend(inventory.gpus.is_empty().then(|| "NVML shows no usable GPU".into()));

        let (dev, to_host) = self.options.dev_directory();
        let device_nodes = match DeviceNodes::find(&kernel.majors(), &dev) {
            Err(Unavailable::NoUvm(_)) => {
                uvm::load(&self.options.driver_root(), modprobe.as_deref()).map_err(Unavailable::NoUvm)?;
                DeviceNodes::find(&kernel.majors(), &dev)?
            }
            other => other?,
        };
        let sockets =
            self.options.host_sockets.iter().filter_map(|daemon| self.socket(*daemon, files)).collect();
        let node = Node {
            seen_at,
            driver_load,
            unresponsive: Vec::new(),
            boot_id: kernel.boot_id().unwrap_or_default(),
            inventory,
            holdings: Holdings::default(),
            nvml,
            volume,
            hook,
            device_nodes,
            sockets,
            to_host,
            host_dev: self.options.through_host_root("/dev".as_ref()),
        };
        warnings.extend(node.complete_host_dev(&node.all_device_nodes()));
        Ok(node)
    }

    /// A mount with no source would stop every container, so a socket counts only while it exists.
    fn socket(&self, daemon: HostSocket, files: &mut Stamp) -> Option<(PathBuf, PathBuf)> {
        let name = match daemon {
            HostSocket::Persistenced => "nvidia-persistenced/socket",
            HostSocket::Fabricmanager => "nvidia-fabricmanager/socket",
        };
        let (root, in_container) = (self.options.driver_root(), Path::new("/var/run").join(name));
        files.add(root.join("run").join(name));
        let inside = Root::open(&root).ok()?;
        let found =
            inside.resolve(Path::new("/run").join(name)).or_else(|_| inside.resolve(&in_container)).ok()?;
        let seen_at = root.join(found.path().strip_prefix("/").ok()?);
        files.add(&seen_at);
        Some((seen_at, in_container))
    }
}
