//! Mounts a staged file or directory at its final path, without hiding any of the pod's own mounts.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use driver_volume::Entry;
use rustix::fs::{FileType, Mode, StatVfsMountFlags};
use rustix::mount::{MountFlags, mount_bind, mount_move, mount_remount};

use crate::oci::Mount;
use crate::rootfs::{Rootfs, is_same, mount_of};

/// Bind-mounts `staged` at `place`. An existing mount there is covered only if `may_cover` accepts it, as for
/// a default mount of the engine.
pub(crate) fn bind(
    rootfs: &Rootfs,
    staged: &Entry,
    place: &Path,
    may_cover: impl Fn(&Mount) -> bool,
) -> io::Result<()> {
    let target = mount_point(rootfs, place, staged)?;
    if is_same(&target, staged) {
        return Ok(());
    }
    let covered = mount_of(target.as_fd())?;
    let is_taken = if mount_of(parent(rootfs, &target)?.as_fd())? != covered {
        !rootfs.mount_with(&target).is_some_and(may_cover)
    } else {
        !rootfs.is_image(&target) && !is_empty(&target)?
    };
    if is_taken {
        return Err(io::Error::other("the pod mounts a volume there"));
    }

    let mut below = Vec::new();
    for mounted in rootfs.mounts().iter().filter(|mounted| mounted.id != covered) {
        // Move only direct submounts. Deeper mounts move with their parent.
        if mounted.top.path().starts_with(target.path())
            && mount_of(parent(rootfs, &mounted.top)?.as_fd())? == covered
        {
            below.push(&mounted.top);
        }
    }
    if rootfs.mount_with(staged).is_some_and(|mount| mount.has_option("ro")) {
        make_read_only(staged)?;
    }
    mount_bind(staged.descriptor_path(), target.descriptor_path())?;
    for top in below {
        let place = mount_point(rootfs, top.path(), top)?;
        mount_move(top.descriptor_path(), place.descriptor_path())?;
    }
    Ok(())
}

/// Makes a mount read-only. crun does so only after the hook, which would leave the hook's bind mounts
/// writable.
pub(crate) fn make_read_only(top: &Entry) -> io::Result<()> {
    let now = rustix::fs::statvfs(top.descriptor_path())?.f_flag;
    if now.contains(StatVfsMountFlags::RDONLY) {
        return Ok(());
    }
    let mut flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::NOEXEC, now.contains(StatVfsMountFlags::NOEXEC));
    Ok(mount_remount(top.descriptor_path(), flags, "")?)
}

/// Creates an empty directory or file to mount `source` on. Like a runtime, this also creates it in a
/// writable volume.
fn mount_point(rootfs: &Rootfs, path: &Path, source: &Entry) -> io::Result<Entry> {
    let make = |directory: BorrowedFd<'_>, name: &OsStr, is_directory: bool| {
        // crun makes a mount read-only only after the hook, so check the configured option.
        if rootfs.mount_with(directory).is_some_and(|mount| mount.has_option("ro")) {
            return Err(io::Error::other("the pod mounts a read-only volume above it"));
        }
        let mode = Mode::from_raw_mode(0o755);
        Ok(match is_directory {
            true => rustix::fs::mkdirat(directory, name, mode),
            false => rustix::fs::mknodat(directory, name, FileType::RegularFile, mode, 0),
        }?)
    };
    rootfs.root.resolve_or(path.parent().unwrap_or(path), |directory, name| make(directory, name, true))?;
    rootfs.root.resolve_or(path, |directory, name| make(directory, name, source.is_directory()))
}

fn parent(rootfs: &Rootfs, entry: &Entry) -> io::Result<Entry> {
    rootfs.root.resolve(entry.path().parent().unwrap_or(entry.path()))
}

/// Whether the file or directory is empty, like a mount point that an earlier container of the pod left in a
/// volume.
fn is_empty(entry: &Entry) -> io::Result<bool> {
    let found = entry.descriptor_path().metadata()?;
    Ok(if found.is_dir() { entry.list()?.is_empty() } else { found.is_file() && found.len() == 0 })
}
