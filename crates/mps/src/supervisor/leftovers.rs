//! The processes of a place, such as a server that has outlived its control daemon.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::error::Error;
use crate::files::failed_to;
use crate::place::Place;

/// The variable that holds a daemon's place. Its servers inherit it, whatever becomes of their parent.
pub(super) const MARK: &str = "GPU_DRA_MPS_PLACE";
/// Both programs' names, as the kernel cuts them.
const NAME: &[u8] = b"nvidia-cuda-mps\n";
const PATIENCE: Duration = Duration::from_secs(5);

/// Kills them, and waits until they have let go of their GPUs.
pub(super) fn kill(place: &Place) -> Result<(), Error> {
    let mark = [MARK.as_bytes(), b"=", place.path().as_os_str().as_bytes()].concat();
    let kill_all = || {
        let pids = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_mps = |pid: &Pid| read(*pid, "comm") == NAME;
        pids.filter_map(Pid::from_raw).filter(is_mps).try_for_each(|pid| kill_if_marked(pid, &mark))
    };
    kill_all().map_err(failed_to("end the MPS processes of", place.path()))
}

fn kill_if_marked(pid: Pid, mark: &[u8]) -> io::Result<()> {
    // Opened first, so that the signal can't reach a later process of the same ID.
    let process = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(()),
        other => other?,
    };
    if !read(pid, "environ").split(|byte| *byte == 0).any(|variable| variable == mark) {
        return Ok(());
    }
    match rustix::process::pidfd_send_signal(&process, Signal::KILL) {
        Err(Errno::SRCH) => return Ok(()),
        other => other?,
    }
    let (start, second) = (Instant::now(), Timespec { tv_sec: 1, tv_nsec: 0 });
    while start.elapsed() < PATIENCE {
        if rustix::event::poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&second)) == Ok(1) {
            return Ok(());
        }
    }
    Err(io::Error::other(format!("process {} is stuck in the kernel; reset the GPU", pid.as_raw_nonzero())))
}

fn read(pid: Pid, file: &str) -> Vec<u8> {
    fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default()
}
