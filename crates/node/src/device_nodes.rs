//! The major and minor numbers of the NVIDIA driver's device nodes.
//!
//! The host creates its device nodes only on first use, so they may be absent or stale. Containers therefore get nodes
//! that are created from the kernel's numbers.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nvidia::{Capability, DeviceNumber, Gpu, Kernel, Majors, Partition};

use crate::unavailable::Unavailable;

pub const CONTROL_MINOR: u32 = 255;
const MODESET_MINOR: u32 = 254;
/// The default and the limit of the `nvidia_fs` module's parameter `max_devices`.
const GDS_NODES: u32 = 16;

/// An additional NVIDIA kernel module. Containers get its device nodes only if the operator asks for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtraModule {
    /// `/dev/gdrdrv`.
    Gdrcopy,
    /// `/dev/nvidia-fs*`, for GPUDirect Storage.
    Gds,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceNode {
    /// The path relative to `/dev`.
    pub name: String,
    pub number: DeviceNumber,
    pub mode: u32,
}

impl DeviceNode {
    pub fn new(name: impl Into<String>, major: u32, minor: u32) -> Self {
        Self { name: name.into(), number: DeviceNumber { major, minor }, mode: 0o666 }
    }

    pub fn named((name, number): &(String, DeviceNumber)) -> Self {
        Self::new(name, number.major, number.minor)
    }

    pub fn channel(major: u32, number: u32) -> Self {
        Self::new(format!("nvidia-caps-imex-channels/channel{number}"), major, number)
    }
}

#[derive(Debug)]
pub struct DeviceNodes {
    /// The driver's `dev` directory, as this process sees it.
    pub directory: PathBuf,
    /// The device nodes that every container needs, whichever GPU it has.
    pub control: Vec<DeviceNode>,
    /// The device nodes of the extra modules that the operator has asked for. Every container gets these too.
    pub optional: Vec<DeviceNode>,
    gpu_major: u32,
    capability_major: Option<u32>,
}

impl DeviceNodes {
    pub fn find(majors: &Majors, directory: &Path) -> Result<Self, Unavailable> {
        let major_of = |name| number_of(&directory.join(name)).map(|number| number.major);
        // A device node outlives its module, so existing nodes are trusted only if /proc does not list the driver.
        let (gpu_major, uvm_major) = match majors.gpu() {
            Some(major) => (Some(major), majors.named("nvidia-uvm")),
            None => (major_of("nvidiactl"), major_of("nvidia-uvm")),
        };
        let gpu_major = gpu_major.ok_or_else(|| Unavailable::NoControlNode(directory.join("nvidiactl")))?;
        let uvm_major =
            uvm_major.ok_or_else(|| Unavailable::NoUvm("nvidia-modprobe did not load it".into()))?;

        let mut control = vec![
            DeviceNode::new("nvidiactl", gpu_major, CONTROL_MINOR),
            DeviceNode::new("nvidia-uvm", uvm_major, 0),
            DeviceNode::new("nvidia-uvm-tools", uvm_major, 1),
        ];
        if majors.named("nvidia-modeset").or(major_of("nvidia-modeset")).is_some() {
            control.push(DeviceNode::new("nvidia-modeset", gpu_major, MODESET_MINOR));
        }
        Ok(Self {
            directory: directory.into(),
            control,
            optional: Vec::new(),
            gpu_major,
            capability_major: majors.named("nvidia-caps"),
        })
    }

    /// Adds a module's device nodes. Fails if the module is not loaded.
    pub fn add(&mut self, module: ExtraModule, kernel: &Kernel) -> Result<(), String> {
        let (feature, name) = match module {
            ExtraModule::Gdrcopy => ("GDRCopy", "gdrdrv"),
            ExtraModule::Gds => ("GPUDirect Storage", "nvidia-fs"),
        };
        let major = kernel.majors().named(name).ok_or_else(|| {
            format!("containers get no {feature} device, since the kernel module {name} is not loaded")
        })?;
        self.optional.retain(|node| node.number.major != major);
        match module {
            ExtraModule::Gdrcopy => self.optional.push(DeviceNode::new(name, major, 0)),
            ExtraModule::Gds => {
                let count = kernel.module_parameter("nvidia_fs", "max_devices");
                let minors = 0..count.filter(|count| (1..GDS_NODES).contains(count)).unwrap_or(GDS_NODES);
                self.optional
                    .extend(minors.map(|minor| DeviceNode::new(format!("{name}{minor}"), major, minor)));
            }
        }
        Ok(())
    }

    /// The device nodes of a whole GPU: `nvidia<minor>` and its DRM nodes.
    pub fn of_gpu(&self, gpu: &Gpu) -> Vec<DeviceNode> {
        // The runtime makes the container's user the owner, so `dri/card*` needs no wider mode than on a host.
        let drm = gpu.drm_nodes.iter().map(|(name, number)| DeviceNode {
            name: format!("dri/{name}"),
            number: *number,
            mode: if name.starts_with("card") { 0o660 } else { 0o666 },
        });
        std::iter::once(self.parent(gpu)).chain(drm).collect()
    }

    /// The GPU's `nvidia<minor>` node, which its partitions need too.
    pub fn parent(&self, gpu: &Gpu) -> DeviceNode {
        DeviceNode::new(format!("nvidia{}", gpu.minor), self.gpu_major, gpu.minor)
    }

    /// A partition's two capability nodes.
    pub fn of_partition(&self, partition: &Partition) -> Result<Vec<DeviceNode>, &'static str> {
        partition.capabilities.into_iter().map(|capability| self.of_capability(capability)).collect()
    }

    pub fn of_capability(&self, Capability { minor, mode }: Capability) -> Result<DeviceNode, &'static str> {
        let major = self.capability_major.ok_or("/proc/devices has no nvidia-caps")?;
        Ok(DeviceNode { mode, ..DeviceNode::new(format!("nvidia-caps/nvidia-cap{minor}"), major, minor) })
    }
}

/// The numbers of the character device at `path`.
pub fn number_of(path: &Path) -> Option<DeviceNumber> {
    let device = path.metadata().ok().filter(|found| found.file_type().is_char_device())?.rdev();
    Some(DeviceNumber { major: rustix::fs::major(device), minor: rustix::fs::minor(device) })
}
