//! Programs that the host's runtime must be able to run.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::StatVfsMountFlags;
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use super::error::{StoreError, failed_to};
use super::label::{self, Label};
use super::write;

/// Copies the program `source` to `target` atomically, unless `target` already has the same content.
pub fn install_program(source: &Path, target: &Path) -> Result<(), StoreError> {
    let program = File::open(source).map_err(failed_to("read", source))?;
    if File::open(target).and_then(|installed| have_same_content(&program, &installed)).unwrap_or(false) {
        return Ok(());
    }
    let (directory, staged) = (target.parent().unwrap_or(target), target.with_extension("new"));
    let install = || {
        write::create_directories(directory)?;
        let lock = File::open(directory)?;
        lock.lock()?;
        let _ = fs::remove_file(&staged);
        write::file(&staged, 0o755, |file| io::copy(&mut &program, file).map(drop))?.sync_all()?;
        label::apply(&staged, Label::HostProgram)?;
        fs::rename(&staged, target)?;
        lock.sync_all()
    };
    install().map_err(failed_to("install", target))
}

/// Compares in small pieces, because the allocator would never release the memory of two whole programs.
fn have_same_content(one: &File, other: &File) -> io::Result<bool> {
    const PIECE_BYTES: usize = 32 << 10;
    let (size, mut ours, mut theirs) = (one.metadata()?.len(), [0; PIECE_BYTES], [0; PIECE_BYTES]);
    if size != other.metadata()?.len() {
        return Ok(false);
    }
    for start in (0..size).step_by(PIECE_BYTES) {
        let length = usize::try_from(size - start).map_or(PIECE_BYTES, |left| left.min(PIECE_BYTES));
        one.read_exact_at(&mut ours[..length], start)?;
        other.read_exact_at(&mut theirs[..length], start)?;
        if ours[..length] != theirs[..length] {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes `directory` executable where its filesystem is mounted `noexec`, as `/var` is on some hosts.
///
/// From a container, the new mount reaches the host if the directory has bidirectional mount propagation. A
/// runtime may clear `noexec` on the container's mount only, so `host_view` gives the same directory below a
/// recursive mount of the host's root. Returns whether anything was mounted.
pub fn allow_execution(directory: &Path, host_view: Option<&Path>) -> Result<bool, StoreError> {
    write::create_directories(directory).map_err(failed_to("create", directory))?;
    let is_noexec =
        |path: &Path| rustix::fs::statvfs(path).is_ok_and(|fs| fs.f_flag.contains(StatVfsMountFlags::NOEXEC));
    if !is_noexec(directory) && !host_view.is_some_and(is_noexec) {
        return Ok(false);
    }
    // A remount does not propagate, but a new mount does, with the flags of its source.
    let remount = || -> io::Result<bool> {
        mount_bind(directory, directory)?;
        mount_remount(directory, MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV, "")?;
        mount_bind(directory, directory)?;
        Ok(true)
    };
    remount().map_err(failed_to("mount without noexec", directory))
}
