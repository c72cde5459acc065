//! NVML in a child process, with a deadline on each call.

mod mig;
pub(crate) mod protocol;
mod queries;
mod raw;
mod raw_mig;
mod session;
mod turns;
mod worker;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use session::Session;
pub(crate) use turns::Access;
pub use worker::serve_worker;

/// One stuck worker may be one sick GPU, so a second may serve the others. More would only pile up.
const MAX_STUCK_WORKERS: usize = 2;

/// Why NVML gave no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NvmlError {
    /// The library refused.
    #[error("{0}")]
    Refused(String),
    /// The call is still running.
    #[error("no answer within {0:?}")]
    Hung(Duration),
    /// Another worker would not make way.
    #[error("other NVML work on this node did not end within {0:?}")]
    Busy(Duration),
    /// The worker crashed, or could not be started.
    #[error("the NVML worker failed: {0}")]
    Worker(String),
    /// Earlier workers ignore even `SIGKILL`.
    #[error("{MAX_STUCK_WORKERS} earlier calls are stuck in the kernel; reset the GPU or reboot")]
    Stuck,
}

/// How long NVML may take.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    /// For changes, and for initialisation, which wakes every GPU that is not in persistence mode.
    pub slow: Duration,
    /// For the queries about one GPU.
    pub query: Duration,
}

/// Starts NVML workers, and keeps count of those that would not die.
#[derive(Debug)]
pub struct Nvml {
    program: PathBuf,
    arguments: Vec<OsString>,
    deadlines: Deadlines,
    lock_directory: Option<PathBuf>,
    killed: Mutex<Vec<Child>>,
}

impl Nvml {
    /// `program`, given `arguments`, must call [`serve_worker`].
    pub fn new(program: impl Into<PathBuf>, arguments: Vec<OsString>, deadlines: Deadlines) -> Self {
        Self { program: program.into(), arguments, deadlines, lock_directory: None, killed: Mutex::default() }
    }

    /// Has the workers of every process that names this directory take turns, through lock files in it.
    #[must_use]
    pub fn taking_turns_in(self, directory: impl Into<PathBuf>) -> Self {
        Self { lock_directory: Some(directory.into()), ..self }
    }

    fn wait_for_turn(&self, access: Access<'_>) -> Result<turns::Turn, NvmlError> {
        let wait = |directory| turns::Turn::wait(directory, access, self.deadlines.slow);
        self.lock_directory.as_deref().map_or(Ok(turns::Turn::default()), wait)
    }

    fn command(&self, library: &Path) -> Result<Command, NvmlError> {
        if self.reap().len() >= MAX_STUCK_WORKERS {
            return Err(NvmlError::Stuck);
        }
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        // NVML opens libcuda by name. A host's general directory would also bring a foreign libc.
        if let Some(directory) = library.parent().filter(|directory| !directory.join("libc.so.6").exists()) {
            command.env("LD_LIBRARY_PATH", directory);
        }
        Ok(command)
    }

    /// Kills a worker, and gives it a moment to let go of the driver.
    fn dismiss(&self, mut worker: Child) {
        let _ = worker.kill();
        for pause in (0..10).map(|step| Duration::from_millis(1 << step)) {
            if !is_running(&mut worker) {
                return;
            }
            std::thread::sleep(pause);
        }
        self.reap().push(worker);
    }

    fn reap(&self) -> MutexGuard<'_, Vec<Child>> {
        let mut killed = self.killed.lock().unwrap_or_else(PoisonError::into_inner);
        killed.retain_mut(is_running);
        killed
    }
}

fn is_running(worker: &mut Child) -> bool {
    matches!(worker.try_wait(), Ok(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_worker_starts_while_two_have_outlived_their_kill() {
        let second = Duration::from_secs(1);
        let nvml = Nvml::new("/bin/true", Vec::new(), Deadlines { slow: second, query: second });
        // No test can make a process ignore SIGKILL, so these two were simply never killed.
        nvml.reap().extend([(); 2].map(|()| Command::new("sleep").arg("60").spawn().unwrap()));
        assert_eq!(nvml.command(Path::new("/library")).unwrap_err(), NvmlError::Stuck);

        let stuck: Vec<_> = nvml.reap().drain(..).collect();
        stuck.into_iter().for_each(|worker| nvml.dismiss(worker));
        assert!(nvml.command(Path::new("/library")).is_ok());
    }
}
