//! Makes the volume's own names lead to the image's compat libraries, where those were chosen.
//!
//! NVIDIA's CUDA images have `/usr/local/nvidia/lib64` in `LD_LIBRARY_PATH`, which the loader tries
//! before its cache. So that directory is covered with one of links. Nothing of the image is mounted.

use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;

use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use crate::compat::Choice;
use crate::rootfs::{INERT, Rootfs};
use crate::volume::Volume;

/// Where the covered directory stays in reach.
const HOSTS: &str = ".host";

pub(crate) fn to_compat(rootfs: &Rootfs, library_volume: &Volume, choice: &Choice) -> io::Result<()> {
    let volume = match library_volume.open(rootfs) {
        _ if choice.compat_libraries.is_empty() => return Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    let cover = volume.descriptor_path().join("lib64");
    if cover.join(HOSTS).exists() {
        return Ok(());
    }
    let covered = driver_volume::Root::open(&volume.descriptor_path())?.resolve("lib64")?;
    let names = covered.list()?;
    library_volume.make_read_only(rootfs)?;
    rootfs.mount_scratch(&covered)?;

    let fill = || {
        std::fs::create_dir(cover.join(HOSTS))?;
        mount_bind(covered.descriptor_path(), cover.join(HOSTS))?;
        for name in names {
            let images = choice.compat_libraries.get(&name).cloned();
            symlink(images.unwrap_or(format!("{HOSTS}/{name}")), cover.join(name))?;
        }
        Ok(mount_remount(&cover, MountFlags::BIND | MountFlags::RDONLY | INERT, "")?)
    };
    // Half a cover would hide the driver.
    fill().or_else(|failure: io::Error| {
        unmount(&cover, UnmountFlags::DETACH).map_err(io::Error::from).and(Err(failure))
    })
}
