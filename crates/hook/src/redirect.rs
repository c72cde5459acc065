//! Redirects the volume's library names to the image's compat libraries, when those were chosen.
//!
//! NVIDIA's CUDA images have `/usr/local/nvidia/lib64` in `LD_LIBRARY_PATH`, which the loader searches before
//! its cache. So a tmpfs of links is mounted over that directory. No file of the image is mounted.

use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;

use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use crate::compat::Choice;
use crate::rootfs::{NO_SUID_DEV_EXEC, Rootfs};
use crate::volume::Volume;

/// The subdirectory of the tmpfs where the original `lib64` is mounted.
const HOST_LIBRARIES: &str = ".host";

pub(crate) fn to_compat(rootfs: &Rootfs, library_volume: &Volume, choice: &Choice) -> io::Result<()> {
    let volume = match library_volume.open(rootfs) {
        _ if choice.compat_libraries.is_empty() => return Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    let cover = volume.descriptor_path().join("lib64");
    if cover.join(HOST_LIBRARIES).exists() {
        return Ok(());
    }
    let covered = driver_volume::Root::open(&volume.descriptor_path())?.resolve("lib64")?;
    let names = covered.list()?;
    library_volume.make_read_only(rootfs)?;
    rootfs.mount_scratch(&covered)?;

    let fill = || {
        std::fs::create_dir(cover.join(HOST_LIBRARIES))?;
        mount_bind(covered.descriptor_path(), cover.join(HOST_LIBRARIES))?;
        for name in names {
            let images = choice.compat_libraries.get(&name).cloned();
            symlink(images.unwrap_or(format!("{HOST_LIBRARIES}/{name}")), cover.join(name))?;
        }
        Ok(mount_remount(&cover, MountFlags::BIND | MountFlags::RDONLY | NO_SUID_DEV_EXEC, "")?)
    };
    // A partly filled tmpfs would hide the driver, so unmount it after a failure.
    fill().or_else(|failure: io::Error| {
        unmount(&cover, UnmountFlags::DETACH).map_err(io::Error::from).and(Err(failure))
    })
}
