//! Socket files. Each plugin instance has its own sockets, so that two instances can overlap in a rollout.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;

/// The size of `sun_path`, less its terminator.
const MAX_PATH_BYTES: usize = 107;

/// A socket could not be opened. A retry can't help until the directory or its permissions change.
#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    /// The socket's path is longer than a Unix socket allows.
    #[error("cannot listen in {directory}: {path} is over {MAX_PATH_BYTES} bytes; use a shorter directory")]
    PathTooLong {
        /// The configured directory.
        directory: PathBuf,
        /// The socket's absolute path.
        path: PathBuf,
    },
    /// The directory could not be created, locked or read.
    #[error("cannot listen in {directory}: {source}")]
    PrepareDirectory {
        /// The configured directory.
        directory: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
    /// The socket could not be bound.
    #[error("cannot listen in {directory}: {source}")]
    Bind {
        /// The configured directory.
        directory: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
}

/// Removes the socket's file when dropped, which is how a plugin deregisters.
pub(crate) struct SocketFile(pub(crate) PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Listens at `<prefix>-<instance>@<role>.sock`, after removing the sockets that dead instances left.
///
/// The kubelet sends a socket's percent-encoded path as the HTTP/2 authority, and h2 allows `%` only
/// before an `@`. Without the `@` in the name, the plugin would never be registered.
pub(crate) fn listen(
    directory: &Path,
    prefix: &str,
    instance: &str,
    role: &str,
) -> Result<(SocketFile, UnixListenerStream), SocketError> {
    let (prefix, suffix) = (format!("{prefix}-"), format!("@{role}.sock"));
    let unusable = |source| SocketError::PrepareDirectory { directory: directory.into(), source };
    let path = std::path::absolute(directory).map_err(unusable)?.join(format!("{prefix}{instance}{suffix}"));
    if path.as_os_str().len() > MAX_PATH_BYTES {
        return Err(SocketError::PathTooLong { directory: directory.into(), path });
    }
    // Without the lock, another instance's socket would look dead between its `bind` and its `listen`.
    let _lock = create_and_lock(directory).map_err(unusable)?;
    for entry in fs::read_dir(directory).map_err(unusable)?.flatten() {
        let is_ours =
            entry.file_name().to_str().is_some_and(|n| n.starts_with(&prefix) && n.ends_with(&suffix));
        if is_ours
            && UnixStream::connect(entry.path()).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
    let listener = UnixListener::bind(&path)
        .map_err(|source| SocketError::Bind { directory: directory.into(), source })?;
    Ok((SocketFile(path), UnixListenerStream::new(listener)))
}

fn create_and_lock(directory: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o750).create(directory)?;
    let lock = File::open(directory)?;
    lock.lock()?;
    Ok(lock)
}

/// Whether another socket in the same directory, whose name has this ending, accepts connections.
pub(crate) fn has_live_peer(own: &SocketFile, ending: &str) -> bool {
    let entries = own.0.parent().and_then(|directory| fs::read_dir(directory).ok()).into_iter().flatten();
    let mut others = entries.flatten().map(|entry| entry.path()).filter(|path| *path != own.0);
    others.any(|path| path.to_string_lossy().ends_with(ending) && UnixStream::connect(path).is_ok())
}
