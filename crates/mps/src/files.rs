//! File operations that the client side and the supervisor share.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::Error;

const MAX_BYTES: u64 = 256 << 10;
/// An MPS server runs as its client's user, who may traverse these directories but not list them.
pub(crate) const TRAVERSE_ONLY: u32 = 0o711;

pub(crate) fn failed_to<E: Into<io::Error>>(action: &'static str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { action, path: path.into(), cause: cause.into() }
}

/// Turns a "not found" error into `None`.
pub(crate) fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn make_directory(path: &Path, mode: u32) -> Result<(), Error> {
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .map_err(failed_to("create", path))
}

pub(crate) fn read(path: &Path) -> Result<Option<String>, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    Ok(if_exists(read).map_err(failed_to("read", path))?.map(|_| String::from_utf8_lossy(&bytes).into()))
}

/// Replaces a file atomically. A directory may have one writer at a time. The file is not synced, because it
/// is void after a reboot.
pub(crate) fn replace(path: &Path, text: &str) -> Result<(), Error> {
    let staged = path.with_file_name(".new");
    fs::write(&staged, text).and_then(|()| fs::rename(&staged, path)).map_err(failed_to("write", path))
}

pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    if_exists(fs::remove_file(path)).map(drop).map_err(failed_to("remove", path))
}

/// Waits for the directory's exclusive lock.
pub(crate) fn lock(path: &Path) -> Result<File, Error> {
    File::open(path).and_then(|file| file.lock().map(|()| file)).map_err(failed_to("lock", path))
}
