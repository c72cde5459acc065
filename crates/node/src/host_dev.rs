//! Creates device nodes and links in real `/dev` directories.
//!
//! Device numbers are valid only for the running kernel, so this module reads the real `/proc`, never `--proc-root`.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use nvidia::Kernel;
use rustix::fs::{CWD, FileType, Mode};

use crate::device_nodes::{CONTROL_MINOR, DeviceNode, number_of};

/// The running kernel and the NVIDIA driver's major number. `None` if the driver is not loaded.
fn running_driver() -> Option<(Kernel, u32)> {
    let kernel = Kernel::new("/proc", "/sys");
    kernel.majors().gpu().map(|major| (kernel, major))
}

/// Creates the nodes that NVML opens in the plugin's own `/dev`, which has only those that the host had when the
/// container started.
pub fn complete_own() -> Result<(), String> {
    let Some((kernel, major)) = running_driver() else { return Ok(()) };
    let (dev, gpu_node) =
        (Path::new("/dev"), |minor| DeviceNode::new(format!("nvidia{minor}"), major, minor));
    let mut needed = vec![DeviceNode::new("nvidiactl", major, CONTROL_MINOR)];
    // Asking for the minors wakes the GPUs, so it is done only when a node is missing.
    if (0..CONTROL_MINOR).map(gpu_node).filter(|node| is_in(dev, node)).count()
        < kernel.bound_addresses().len()
    {
        needed.extend(kernel.bound_minors().into_iter().map(gpu_node));
    }
    needed
        .iter()
        .try_for_each(|node| make(dev, node, &kernel))
        .map_err(|cause| format!("cannot make a node in /dev: {cause}"))
}

/// Makes the host's nodes as `nvidia-modprobe` would, and the `/dev/char` links that udev would.
///
/// In a user namespace, a runtime can't create device nodes, so it bind-mounts the host's. Without the links,
/// `systemctl daemon-reload` revokes running containers' GPU access under older runc and systemd releases.
pub fn complete_hosts(dev: &Path, nodes: &[DeviceNode]) -> Result<(), String> {
    let Some((kernel, _)) = running_driver() else { return Ok(()) };
    let may_make_nodes = kernel.parameter("ModifyDeviceFiles") != Some(0);
    let complete = |node: &DeviceNode| {
        if may_make_nodes {
            make(dev, node, &kernel)?;
        }
        fs::create_dir_all(dev.join("char"))?;
        match symlink(
            Path::new("..").join(&node.name),
            dev.join(format!("char/{}:{}", node.number.major, node.number.minor)),
        ) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    };
    // Skip the DRM nodes, which udev manages.
    let mut own = nodes.iter().filter(|node| !node.name.starts_with("dri/"));
    own.try_for_each(complete).map_err(|cause| format!("cannot complete {}: {cause}", dev.display()))
}

fn is_in(dev: &Path, node: &DeviceNode) -> bool {
    number_of(&dev.join(&node.name)) == Some(node.number)
}

/// Creates a device node, with the owner and at most the mode that the kernel module's parameters specify.
pub fn make(dev: &Path, node: &DeviceNode, kernel: &Kernel) -> io::Result<()> {
    if is_in(dev, node) {
        return Ok(());
    }
    let path = dev.join(&node.name);
    fs::create_dir_all(path.parent().unwrap_or(dev))?;
    let _ = fs::remove_file(&path);
    let device = rustix::fs::makedev(node.number.major, node.number.minor);
    rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), device)?;
    chown(&path, kernel.parameter("DeviceFileUID"), kernel.parameter("DeviceFileGID"))?;
    fs::set_permissions(
        path,
        Permissions::from_mode(node.mode & kernel.parameter("DeviceFileMode").unwrap_or(0o666)),
    )
}
