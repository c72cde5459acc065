//! Loads `nvidia-uvm`. On a host the first CUDA program does that, but one in a container can't.

use std::ffi::OsString;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_MESSAGE_BYTES: u64 = 1024;

/// Runs the driver's `nvidia-modprobe` inside the driver's root, where the modules and `modprobe` are.
pub fn load(driver_root: &Path, modprobe: Option<&Path>) -> Result<(), String> {
    let modprobe = modprobe.ok_or("the driver has no nvidia-modprobe")?;
    let run = || {
        // Capture stderr in a memfd: unlike a pipe, it can be read without waiting for the program's leftover children.
        let mut messages =
            std::fs::File::from(rustix::fs::memfd_create("messages", rustix::fs::MemfdFlags::CLOEXEC)?);
        let mut command = Command::new(process::THIS_PROGRAM);
        command.arg("in-root").args([driver_root, modprobe]).args(["-u", "-c=0"]).env_clear();
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(messages.try_clone()?).spawn()?;
        let start = Instant::now();
        while child.try_wait()?.is_none() {
            if start.elapsed() > DEADLINE {
                child.kill()?;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let (status, mut message) = (child.wait()?, Vec::new());
        messages.rewind()?;
        messages.take(MAX_MESSAGE_BYTES).read_to_end(&mut message)?;
        let failure = || io::Error::other(format!("{status} {}", String::from_utf8_lossy(&message).trim()));
        status.success().then_some(()).ok_or_else(failure)
    };
    run().map_err(|cause: io::Error| format!("{} failed: {cause}", modprobe.display()))
}

/// Executes `command` in place of this process, chrooted to `root`. Returns only on failure.
pub fn exec_in_root(root: &Path, command: &[OsString]) -> io::Error {
    let Some((program, arguments)) = command.split_first() else { return io::ErrorKind::InvalidInput.into() };
    match rustix::process::chroot(root) {
        Ok(()) => Command::new(program).args(arguments).current_dir("/").exec(),
        Err(cause) => io::Error::other(format!("cannot enter {}: {cause}", root.display())),
    }
}
