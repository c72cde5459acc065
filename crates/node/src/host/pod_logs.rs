//! Lists the pods on this node from the names of the kubelet's log directories, which works without the API server.

use std::path::Path;
use std::{fs, io};

/// The kubelet has a directory `<namespace>_<name>_<UID>` here for as long as a pod is on the node.
pub const POD_LOGS: &str = "/var/log/pods";

pub struct LoggedPod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

pub fn pods_in(directory: &Path) -> io::Result<Vec<LoggedPod>> {
    let parse = |entry: fs::DirEntry| {
        let parts = Vec::from_iter(entry.file_name().to_str()?.split('_').map(String::from));
        let [namespace, name, uid] = parts.try_into().ok()?;
        Some(LoggedPod { namespace, name, uid })
    };
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => Ok(entries?.flatten().filter_map(parse).collect()),
    }
}
