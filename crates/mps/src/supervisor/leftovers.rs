//! Kills a daemon's remaining processes, such as a server that has outlived its control daemon.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::error::Error;
use crate::files::failed_to;
use crate::run_directory::RunDirectory;

/// The environment variable that holds a daemon's run directory. Servers inherit it, so it identifies
/// orphaned ones too.
pub(super) const OWNER_VARIABLE: &str = "GPU_DRA_MPS_PLACE";
/// The `comm` of both MPS programs, which the kernel truncates to 15 bytes.
const NAME: &[u8] = b"nvidia-cuda-mps\n";
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// Kills the MPS processes of a run directory, and waits until they have exited and released their GPUs.
pub(super) fn kill(run_directory: &RunDirectory) -> Result<(), Error> {
    let owner = [OWNER_VARIABLE.as_bytes(), b"=", run_directory.path().as_os_str().as_bytes()].concat();
    let kill_all = || {
        let pids = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_mps = |pid: &Pid| read(*pid, "comm") == NAME;
        pids.filter_map(Pid::from_raw).filter(is_mps).try_for_each(|pid| kill_if_owned(pid, &owner))
    };
    kill_all().map_err(failed_to("end the MPS processes of", run_directory.path()))
}

fn kill_if_owned(pid: Pid, owner: &[u8]) -> io::Result<()> {
    // Open the pidfd before the check, so that the signal cannot reach a process that reuses the PID.
    let process = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(()),
        other => other?,
    };
    if !read(pid, "environ").split(|byte| *byte == 0).any(|variable| variable == owner) {
        return Ok(());
    }
    match rustix::process::pidfd_send_signal(&process, Signal::KILL) {
        Err(Errno::SRCH) => return Ok(()),
        other => other?,
    }
    let (start, second) = (Instant::now(), Timespec { tv_sec: 1, tv_nsec: 0 });
    while start.elapsed() < KILL_TIMEOUT {
        if rustix::event::poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&second)) == Ok(1) {
            return Ok(());
        }
    }
    Err(io::Error::other(format!("process {} is stuck in the kernel; reset the GPU", pid.as_raw_nonzero())))
}

fn read(pid: Pid, file: &str) -> Vec<u8> {
    fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default()
}
