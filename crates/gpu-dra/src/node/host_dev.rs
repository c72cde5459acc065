//! What the plugin adds to real `/dev` directories.
//!
//! Their numbers mean something only to the running kernel, so this asks `/proc` itself and never `--proc-root`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::Path;

use nvidia::Kernel;
use rustix::fs::{CWD, FileType, Mode};

use super::Node;
use super::device_nodes::{CONTROL_MINOR, DeviceNode, number_of};

fn running_kernel() -> Kernel {
    Kernel::new("/proc", "/sys")
}

/// Makes the nodes that NVML opens. A container's `/dev` has only those that the host had at its start.
pub fn complete_own_dev() -> Result<(), String> {
    let kernel = running_kernel();
    let Some(major) = kernel.majors().gpu() else { return Ok(()) };
    let gpu_node = |minor| DeviceNode::new(format!("nvidia{minor}"), major, minor);
    let is_there = |node: &DeviceNode| number_of(&Path::new("/dev").join(&node.name)) == Some(node.number);

    let mut needed = vec![DeviceNode::new("nvidiactl", major, CONTROL_MINOR)];
    // Asking for the minors can block on a sick GPU, so it is done only when a node is missing.
    if (0..CONTROL_MINOR).map(gpu_node).filter(is_there).count() < kernel.bound_addresses().len() {
        needed.extend(kernel.bound_minors().into_iter().map(gpu_node));
    }
    for node in needed.iter().filter(|node| !is_there(node)) {
        let path = Path::new("/dev").join(&node.name);
        let _ = fs::remove_file(&path);
        let device = rustix::fs::makedev(node.number.major, node.number.minor);
        rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, device)
            .map_err(|cause| format!("cannot make {}: {cause}", path.display()))?;
    }
    Ok(())
}

/// Makes the `/dev/char` links that udev would. Without them, `systemctl daemon-reload` takes the
/// GPUs from running containers under older runc and systemd releases.
pub fn link_char_devices(node: &Node, host_dev: &Path) -> Result<(), String> {
    if running_kernel().majors().gpu().is_none() {
        return Ok(());
    }
    let (nodes, directory) = (&node.device_nodes, host_dev.join("char"));
    let link = |device: DeviceNode| {
        let link = directory.join(format!("{}:{}", device.number.major, device.number.minor));
        match symlink(node.to_host.path(&nodes.directory.join(device.name)), link) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => io::Result::Ok(()),
        }
    };
    let mut all =
        nodes.control.iter().cloned().chain(node.inventory.gpus.iter().flat_map(|gpu| nodes.of_gpu(gpu)));
    fs::create_dir_all(&directory)
        .and_then(|()| all.try_for_each(link))
        .map_err(|cause| format!("cannot make links in {}: {cause}", directory.display()))
}
