//! Finds the cgroup v2 hierarchy, and a process in it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cgroup::is_cgroup_v2;
use crate::{Cgroup, Error, Unavailable};

/// A mount of cgroup v2.
#[derive(Clone, Debug)]
pub struct Hierarchy(Cgroup);

impl Hierarchy {
    /// Finds the mount at the paths that container runtimes use, on a host whose `/` is at `host_root`.
    pub fn find(host_root: impl AsRef<Path>) -> Result<Self, Unavailable> {
        let usual = host_root.as_ref().join("sys/fs/cgroup");
        let mount = [usual.clone(), usual.join("unified")].into_iter().find(|path| is_cgroup_v2(path));
        mount.map(|path| Self(Cgroup(path))).ok_or(Unavailable::NoCgroupV2(usual))
    }

    /// The top of the mount.
    pub fn root(&self) -> &Cgroup {
        &self.0
    }

    /// The cgroup of a process of the caller's PID namespace, or `None` if this mount does not show it.
    pub fn cgroup_of(&self, pid: u32) -> Result<Option<Cgroup>, Error> {
        let path = PathBuf::from(format!("/proc/{pid}/cgroup"));
        let listing = fs::read(&path).map_err(|cause| Error::System { step: "read", path, cause })?;
        let listing = String::from_utf8_lossy(&listing);
        let named = listing.lines().find_map(|line| line.strip_prefix("0::")).map(|path| self.0.join(path));

        let pid = pid.to_string();
        let has_process = |cgroup: &Cgroup| {
            fs::read_to_string(cgroup.path().join("cgroup.procs"))
                .is_ok_and(|members| members.lines().any(|member| member == pid))
        };
        // The path in `/proc` is relative to the caller's cgroup namespace, which may differ from the mount's
        // root. If the process is not there, search the whole mount.
        match named.filter(has_process) {
            Some(cgroup) => Ok(Some(cgroup)),
            None => Ok(self.0.descendants()?.into_values().chain([self.0.clone()]).find(has_process)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_without_cgroup_v2_is_told_how_to_get_it() {
        let host = tempfile::tempdir().unwrap();
        fs::create_dir_all(host.path().join("sys/fs/cgroup/unified")).unwrap();
        let error = Hierarchy::find(host.path()).unwrap_err();
        assert!(matches!(error, Unavailable::NoCgroupV2(_)));
        assert!(error.to_string().contains("unified_cgroup_hierarchy"));
    }
}
