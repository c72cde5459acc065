//! Socket files. Each instance has its own, so two can overlap in a rollout.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;

/// The size of `sun_path`, less its terminator.
const MAX_PATH_BYTES: usize = 107;

/// A socket could not be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen in {directory}: {cause}")]
pub struct SocketError {
    directory: PathBuf,
    cause: io::Error,
}

/// Removes the socket's file when dropped, which is how a plugin deregisters.
pub(crate) struct SocketFile(pub(crate) PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Listens at `<prefix>-<instance>@<role>.sock`, after removing such sockets of dead instances.
///
/// The kubelet sends a socket's percent-encoded path as the HTTP/2 authority, and h2 allows `%` only
/// before an `@`. Without that character in the name, the plugin never gets registered.
pub(crate) fn listen(
    directory: &Path,
    prefix: &str,
    instance: &str,
    role: &str,
) -> Result<(SocketFile, UnixListenerStream), SocketError> {
    let (prefix, suffix) = (format!("{prefix}-"), format!("@{role}.sock"));
    let bind = || {
        let path = std::path::absolute(directory)?.join(format!("{prefix}{instance}{suffix}"));
        if path.as_os_str().len() > MAX_PATH_BYTES {
            let limit = format!("{} is over {MAX_PATH_BYTES} bytes; use a shorter directory", path.display());
            return Err(io::Error::other(limit));
        }
        DirBuilder::new().recursive(true).mode(0o750).create(directory)?;
        // Between its bind and its listen, another instance's socket would look dead.
        let lock = File::open(directory)?;
        lock.lock()?;
        for entry in fs::read_dir(directory)?.flatten() {
            let is_ours =
                entry.file_name().to_str().is_some_and(|n| n.starts_with(&prefix) && n.ends_with(&suffix));
            if is_ours
                && UnixStream::connect(entry.path()).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let listener = UnixListener::bind(&path)?;
        Ok((SocketFile(path), UnixListenerStream::new(listener)))
    };
    bind().map_err(|cause| SocketError { directory: directory.into(), cause })
}

/// Whether another socket in the same directory, whose name has this ending, takes connections.
pub(crate) fn has_live_peer(own: &SocketFile, ending: &str) -> bool {
    let entries = own.0.parent().and_then(|directory| fs::read_dir(directory).ok()).into_iter().flatten();
    let mut others = entries.flatten().map(|entry| entry.path()).filter(|path| *path != own.0);
    others.any(|path| path.to_string_lossy().ends_with(ending) && UnixStream::connect(path).is_ok())
}
