//! The application profile by which EGL and Vulkan list only the container's own GPUs.

use std::io::{self, ErrorKind};

use crate::rootfs::Rootfs;

const DIRECTORY: &str = "/etc/nvidia/nvidia-application-profiles-rc.d";
/// The container toolkit's file name, so that a copy left by `docker commit` is replaced.
const NAME: &str = "10-container.conf";

pub(crate) fn limit_to_own_gpus(rootfs: &Rootfs) -> io::Result<()> {
    let nodes = match rootfs.root.resolve("/dev") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other?.list()?,
    };
    let minors = nodes.iter().filter_map(|name| name.strip_prefix("nvidia")?.parse().ok());
    let mask = minors.filter_map(|minor| 1_u64.checked_shl(minor)).fold(0, |mask, bit| mask | bit);
    if mask == 0 {
        return Ok(());
    }
    // The driver's dialect of JSON has hexadecimal numbers. An empty pattern matches every process.
    let profile = format!(
        r#"{{"rules": [{{"pattern": [], "profile": "gpu-dra"}}],
 "profiles": [{{"name": "gpu-dra", "settings": ["EGLVisibleDGPUDevices", {mask:#x}]}}]}}
"#
    );
    rootfs.directory(DIRECTORY)?.write(NAME, profile.as_bytes())
}
