//! The crate's errors. [`Unavailable`] holds those that are permanent on a host.

use std::io;
use std::path::{Path, PathBuf};

use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_GUARDS};

/// Why this host cannot enforce device rules. Retrying does not help.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    /// The host has cgroup v1 alone.
    #[error("cgroup v2 is not mounted at {0} or its `unified`; boot with systemd.unified_cgroup_hierarchy=1")]
    NoCgroupV2(PathBuf),
    /// The caller lacks a capability, or a security module or seccomp forbids the call.
    #[error("bpf(2) is not permitted ({0}); run privileged, and outside any user namespace")]
    NotPermitted(io::Error),
    /// The kernel is too old, or was built without BPF.
    #[error("the kernel lacks what device rules need ({0}); use Linux 6.1 or later with CONFIG_CGROUP_BPF")]
    Unsupported(String),
}

/// A failed operation.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This host cannot enforce device rules.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The cgroup was removed, or is not there yet.
    #[error("there is no cgroup {0}")]
    NoCgroup(PathBuf),
    /// Rules for this cgroup would have no effect, or would reach every cgroup.
    #[error("{cgroup} is not 1 to {MAX_DEPTH} levels below {root}, where the device rules are")]
    OutOfReach {
        /// The cgroup that was named.
        cgroup: PathBuf,
        /// The root of the rules.
        root: PathBuf,
    },
    /// The policy is too large.
    #[error("{0} guards and exceptions are over the limit of {MAX_GUARDS}; guard whole majors instead")]
    TooManyGuards(usize),
    /// The rules map is full, even after pruning deleted cgroups.
    #[error("the device rules are at their limit of {MAX_ENTRIES} entries; end some containers")]
    Full,
    /// Another program was attached without `BPF_F_ALLOW_MULTI`.
    #[error("a device program at or above {0} allows no other beside it; `bpftool cgroup tree` shows which")]
    Exclusive(PathBuf),
    /// The rules are in another release's format, so this release can only remove them.
    #[error("the device rules at {0} are in another release's format; remove them, or run that release")]
    UnknownFormat(PathBuf),
    /// The kernel's verifier refused the program.
    #[error("the kernel refused the device program: {cause}: {log}; please report this with `uname -r`")]
    Refused {
        /// The call's error.
        cause: io::Error,
        /// The end of the verifier's log.
        log: String,
    },
    /// Any other failure of a system call.
    #[error("cannot {step} {path}: {cause}")]
    System {
        /// What was tried.
        step: &'static str,
        /// On which cgroup.
        path: PathBuf,
        /// The call's error.
        cause: io::Error,
    },
}

impl Error {
    /// For a failed call on a cgroup's directory.
    pub(crate) fn of_file(step: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| match cause.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV) => Self::NoCgroup(path.into()),
            _ => Self::System { step, path: path.into(), cause },
        }
    }

    /// For a failed `bpf(2)`.
    pub(crate) fn of_bpf(step: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => Unavailable::NotPermitted(cause).into(),
            Some(libc::ENOSYS) => Unavailable::Unsupported("there is no bpf(2)".into()).into(),
            _ => Self::System { step, path: path.into(), cause },
        }
    }
}
