//! Finds the sockets in a directory on which a plugin is listening.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub(crate) const KUBELET_SOCKET: &str = "kubelet.sock";

/// The Go driver's socket, if the Go driver is listening in the plugin directory that it shares with this driver.
pub fn go_driver(plugin_directory: &Path) -> io::Result<Option<PathBuf>> {
    let is_its_own = |name: &String| ["dra.sock", "plugin.sock"].contains(&name.as_str());
    Ok(live_sockets(plugin_directory)?.into_iter().find(is_its_own).map(|name| plugin_directory.join(name)))
}

/// The names of a directory's sockets at which a plugin may be listening, sorted.
pub fn live_sockets(directory: &Path) -> io::Result<Vec<String>> {
    let entries = match std::fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let may_be_socket = |entry: &std::fs::DirEntry| entry.file_type().map_or(true, |kind| kind.is_socket());
    let entries = entries.collect::<io::Result<Vec<_>>>()?.into_iter();
    let names = entries.filter(may_be_socket).filter_map(|entry| entry.file_name().into_string().ok());
    let mut live: Vec<_> =
        names.filter(|name| name != KUBELET_SOCKET && may_be_listening(&directory.join(name))).collect();
    live.sort();
    Ok(live)
}

/// Connects without blocking, because a blocking connect would hang on a stopped process whose backlog is full.
fn may_be_listening(path: &Path) -> bool {
    let connect = || {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(socket, &SocketAddrUnix::new(path)?)
    };
    !matches!(connect(), Err(Errno::CONNREFUSED | Errno::NOENT))
}
