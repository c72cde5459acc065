//! Makes the volume's own names lead to the image's compat libraries, where those were chosen.
//!
//! NVIDIA's CUDA images have `/usr/local/nvidia/lib64` in `LD_LIBRARY_PATH`, which the loader tries
//! before its cache. So that directory is covered with one of links. Nothing of the image is mounted.

use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use driver_volume::{COMPAT_DIRECTORY, MOUNT_POINT};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind, mount_change, mount_remount, unmount,
};

use crate::compat::Choice;
use crate::rootfs::{INERT, Rootfs};

/// Where the covered directory stays in reach.
const HOSTS: &str = ".host";

pub(crate) fn to_compat(rootfs: &Rootfs, volume_on_host: &Path, choice: &Choice) -> io::Result<()> {
    let volume = match rootfs.root.resolve(MOUNT_POINT) {
        _ if choice.compat_libraries.is_empty() => return Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    let identity = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino()));
    if identity(&volume.descriptor_path())? != identity(volume_on_host)? {
        return Err(io::Error::other("something else is mounted in its place"));
    }
    // From here on every path is below the volume's descriptor, where no image has a say.
    let cover = volume.descriptor_path().join("lib64");
    if cover.join(HOSTS).exists() {
        return Ok(());
    }
    let covered = driver_volume::Root::open(&volume.descriptor_path())?.resolve("lib64")?;
    let names = covered.list()?;
    // In a pod with bidirectional mounts, the cover would otherwise reach the host.
    mount_change(volume.descriptor_path(), MountPropagationFlags::PRIVATE)?;
    rootfs.mount_scratch(&covered)?;

    let fill = || {
        std::fs::create_dir(cover.join(HOSTS))?;
        mount_bind(covered.descriptor_path(), cover.join(HOSTS))?;
        for name in names {
            let images = choice.compat_libraries.get(&name).map(|file| format!("{COMPAT_DIRECTORY}/{file}"));
            symlink(images.unwrap_or(format!("{HOSTS}/{name}")), cover.join(name))?;
        }
        Ok(mount_remount(&cover, MountFlags::BIND | MountFlags::RDONLY | INERT, "")?)
    };
    // Half a cover would hide the driver.
    fill().or_else(|failure: io::Error| {
        unmount(&cover, UnmountFlags::DETACH).map_err(io::Error::from).and(Err(failure))
    })
}
