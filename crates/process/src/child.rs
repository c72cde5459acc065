//! Runs a short-lived child process that may hang.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};

const MAX_OUTPUT_BYTES: u64 = 256 << 10;
const MAX_MESSAGE_CHARS: usize = 1024;
const POLL: Duration = Duration::from_millis(3);

/// What becomes of a child that passes its time limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overdue {
    /// It is killed.
    Kill,
    /// It may finish later. A signal would not end its wait in the kernel, and could interrupt a driver's work.
    Leave,
}

/// Returns what the child has printed to both streams. The error has the kind `TimedOut` after `limit`.
pub fn run(command: &mut Command, limit: Duration, overdue: Overdue) -> io::Result<String> {
    // Unlike a pipe, a memfd can be read without waiting for the program's leftover children.
    let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    let mut child = command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > limit {
            if overdue == Overdue::Kill {
                child.kill()?;
            }
            crate::supervisor::spawn_thread("an overdue child's exit", move || drop(child.wait()))
                .map(drop)?;
            return Err(io::Error::new(ErrorKind::TimedOut, format!("it has not ended after {limit:?}")));
        }
        std::thread::sleep(POLL);
    }
    let (status, mut bytes) = (child.wait()?, Vec::new());
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    if status.success() {
        return Ok(text.into());
    }
    Err(io::Error::other(format!("{status} {:.MAX_MESSAGE_CHARS$}", text.trim())))
}
