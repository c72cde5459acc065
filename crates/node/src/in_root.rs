//! Runs one of the host's programs inside the root that has its libraries and the kernel's modules.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use process::child::{self, Overdue};

const DEADLINE: Duration = Duration::from_secs(30);

pub fn run(root: &Path, program: &Path, arguments: &[&str]) -> Result<(), String> {
    let mut command = Command::new(process::THIS_PROGRAM);
    command.arg("in-root").args([root, program]).args(arguments).stdin(Stdio::null());
    command.env_clear().env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
    let outcome = child::run(&mut command, DEADLINE, Overdue::Kill);
    outcome.map(drop).map_err(|cause| format!("{} failed: {cause}", program.display()))
}

/// Executes `command` in place of this process, chrooted to `root`. Returns only on failure.
pub fn exec_in_root(root: &Path, command: &[OsString]) -> io::Error {
    let Some((program, arguments)) = command.split_first() else { return io::ErrorKind::InvalidInput.into() };
    match rustix::process::chroot(root) {
        Ok(()) => Command::new(program).args(arguments).current_dir("/").exec(),
        Err(cause) => io::Error::other(format!("cannot enter {}: {cause}", root.display())),
    }
}
