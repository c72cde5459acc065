//! Moves a `createRuntime` hook into the container.
//!
//! A `createContainer` hook starts there, but too late and with too few rights: crun before 1.26 has made
//! the root read-only by then, and in a user namespace the bundle may be out of reach.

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
    // First, since the container's root user may be unable to reach that path.
    let rootfs = Rootfs::open(root, config)?;
    users.map_or(Ok(()), become_root_of).map_err(Error::Namespaces)?;
    Ok(rootfs)
}

/// The process's namespace of this kind, unless the hook is in it already.
pub(crate) fn other_than_ours(pid: u32, kind: &str) -> io::Result<Option<File>> {
    let [theirs, ours] = [&pid.to_string(), "self"].map(|process| format!("/proc/{process}/ns/{kind}"));
    (identity(theirs.as_ref())? != identity(ours.as_ref())?).then(|| File::open(theirs)).transpose()
}

/// What the hook makes then belongs to the container's root, and the image meets none of the host's rights.
fn become_root_of(users: File) -> io::Result<()> {
    // A runtime without root may not drop groups, and has none that matter.
    let _ = rustix::thread::set_thread_groups(&[]);
    move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
    set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    // A change of user closes /proc/self/fdinfo to the process itself.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}
