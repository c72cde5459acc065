//! SELinux labels.

use std::io;
use std::path::Path;

use rustix::fs::XattrFlags;
use rustix::io::Errno;

const ATTRIBUTE: &str = "security.selinux";

#[derive(Clone, Copy)]
pub(super) enum Label {
    /// Any container may read and execute it.
    SharedWithContainers,
    /// The runtime may execute it, and no container may write it.
    HostProgram,
}

/// Lets every container use `path` on a host with SELinux. Elsewhere it does nothing.
pub fn share_with_containers(path: &Path) -> io::Result<()> {
    apply(path, Label::SharedWithContainers)
}

/// Labels `path` on a host with SELinux, which is detected by a label on any parent directory.
pub(super) fn apply(path: &Path, label: Label) -> io::Result<()> {
    let is_labelled = |directory: &Path| rustix::fs::getxattr(directory, ATTRIBUTE, &mut [0u8; 0]).is_ok();
    if !path.ancestors().skip(1).any(is_labelled) {
        return Ok(());
    }
    let context: &[u8] = match label {
        Label::SharedWithContainers => b"system_u:object_r:container_file_t:s0\0",
        Label::HostProgram => b"system_u:object_r:bin_t:s0\0",
    };
    match rustix::fs::lsetxattr(path, ATTRIBUTE, context, XattrFlags::empty()) {
        // Not an error: the policy lacks these types (Bottlerocket), the filesystem has a fixed label, or the
        // caller is not root.
        Err(Errno::INVAL | Errno::NOTSUP | Errno::PERM | Errno::ACCESS) => Ok(()),
        other => Ok(other?),
    }
}
