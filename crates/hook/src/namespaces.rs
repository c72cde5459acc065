//! Moves a `createRuntime` hook into the container's namespaces.
//!
//! A `createContainer` hook already starts there, but too late and with too few privileges. crun before 1.26
//! has made the root read-only by then, and in a user namespace the bundle may be unreadable.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space, set_thread_res_gid, set_thread_res_uid};

use crate::error::Error;
use crate::oci::Config;
use crate::rootfs::{Rootfs, identity};

/// Joins the mount and user namespaces of the process `pid`, and opens its root there.
pub(crate) fn enter(pid: u32, root: &Path, config: &Config) -> Result<Rootfs, Error> {
    let [mounts, users] = ["mnt", "user"].map(|kind| other_than_ours(pid, kind).map_err(Error::Namespaces));
    let (mounts, users) = (mounts?, users?);
    if let Some(mounts) = mounts {
        let joined = move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount));
        joined.map_err(|cause| Error::Namespaces(cause.into()))?;
    }
    // Open the root before changing user, because the container's root user may have no access to its path.
    let rootfs = Rootfs::open(root, config)?;
    users.map_or(Ok(()), become_root_of).map_err(Error::Namespaces)?;
    Ok(rootfs)
}

/// The process's namespace of this kind, unless the hook is in it already.
pub(crate) fn other_than_ours(pid: u32, kind: &str) -> io::Result<Option<File>> {
    let [theirs, ours] = [&pid.to_string(), "self"].map(|process| format!("/proc/{process}/ns/{kind}"));
    (identity(theirs.as_ref())? != identity(ours.as_ref())?).then(|| File::open(theirs)).transpose()
}

/// Becomes root in the container's user namespace. New files then belong to the container's root, and the
/// image's files are handled without the host's privileges.
fn become_root_of(users: File) -> io::Result<()> {
    // Under a rootless runtime the groups cannot be dropped, and they grant nothing that matters.
    let _ = rustix::thread::set_thread_groups(&[]);
    move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
    set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    // Changing user makes the process non-dumpable, which blocks its own access to /proc/self/fdinfo.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}
