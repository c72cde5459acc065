//! Stops NVML from creating device nodes in the container for GPUs that the container was not given.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;

use driver_volume::Entry;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use crate::rootfs::{NO_SUID_DEV_EXEC, Rootfs};

const DIRECTORY: &str = "/proc/driver/nvidia";
const PARAMS: &str = "/proc/driver/nvidia/params";
const MAX_BYTES: u64 = 64 << 10;

/// Covers the driver's parameters with a copy that says `ModifyDeviceFiles: 0`.
pub(crate) fn forbid_node_creation(rootfs: &Rootfs) -> io::Result<()> {
    let params = match rootfs.root.resolve(PARAMS) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    if params.path().as_os_str() != PARAMS {
        return Err(io::Error::other("it is behind a link"));
    }
    let text = String::from_utf8_lossy(&params.read(MAX_BYTES)?).into_owned();
    let masked = text.replace("ModifyDeviceFiles: 1\n", "ModifyDeviceFiles: 0\n");
    if masked == text {
        return Ok(());
    }

    // The copy needs a temporary tmpfs. Its mount point is in /proc, where no pod can rename a directory
    // meanwhile.
    rootfs.mount_scratch(&rootfs.root.resolve(DIRECTORY)?)?;
    let scratch = rootfs.root.resolve(DIRECTORY)?;
    let covered = cover(&params, &scratch, &masked);
    unmount(scratch.descriptor_path(), UnmountFlags::DETACH)?;
    covered?;
    let flags = MountFlags::BIND | MountFlags::RDONLY | NO_SUID_DEV_EXEC;
    Ok(mount_remount(rootfs.root.resolve(PARAMS)?.descriptor_path(), flags, "")?)
}

fn cover(params: &Entry, scratch: &Entry, text: &str) -> io::Result<()> {
    let copy = scratch.descriptor_path().join("params");
    File::options().write(true).create_new(true).mode(0o444).open(&copy)?.write_all(text.as_bytes())?;
    Ok(mount_bind(copy, params.descriptor_path())?)
}
