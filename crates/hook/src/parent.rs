//! The OCI runtime that has started the hook.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The runtime's directory in `/proc`.
pub(crate) fn directory() -> Option<PathBuf> {
    // Unlike getppid, this gives the parent's PID as /proc numbers it, even from inside a PID namespace.
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(format!("/proc/{}", status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim()).into())
}

/// The absolute path after `flag` on the runtime's command line. Engines pass the two as separate arguments.
pub(crate) fn path_after(flag: &str) -> Option<PathBuf> {
    let line = std::fs::read(directory()?.join("cmdline")).ok()?;
    let value = line.split(|byte| *byte == 0).skip_while(|word| *word != flag.as_bytes()).nth(1)?;
    Some(PathBuf::from(OsStr::from_bytes(value))).filter(|path| path.is_absolute())
}
