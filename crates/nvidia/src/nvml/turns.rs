//! File locks by which the workers of several processes keep out of each other's way.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify;
use rustix::io::Errno;

use super::NvmlError;

/// How soon a watcher notices that it is in the way, on a node that has run out of inotify instances.
const GLANCE: Duration = Duration::from_millis(200);

/// What a worker needs to have to itself.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// Nothing.
    Reading,
    /// Nothing, and for good. It makes way for a mode change.
    Watching,
    /// The same, beside an earlier watch. A mode change may be waiting for that one, so this does not wait.
    Relieving,
    /// One GPU, by its UUID.
    Changing(&'a str),
    /// All of NVML too, since any other client blocks a mode change. It waits this long for that.
    SwitchingMode(&'a str, Duration),
}

/// The locks of one worker.
#[derive(Default)]
pub(super) struct Turn {
    _held: Vec<File>,
    /// A watcher leaves this unlocked, and looks whether a mode change has taken it.
    contested: Option<File>,
    /// Readable when it is worth looking: a mode change has that lock, and has come to the watchers'.
    knock: Option<OwnedFd>,
    /// The worker inherits this one. A change may go on in the kernel after the worker or its parent
    /// was killed, and nobody must judge the GPU before that has ended.
    pub(super) gpu: Option<File>,
}

impl Turn {
    pub(super) fn wait(directory: &Path, access: Access<'_>, limit: Duration) -> Result<Self, NvmlError> {
        let gpu = match access {
            Access::Reading | Access::Watching | Access::Relieving => None,
            Access::Changing(gpu) | Access::SwitchingMode(gpu, _) => {
                Some(lock(&directory.join(format!("nvml-{gpu}")), File::try_lock, limit)?)
            }
        };
        let (workers, watchers) = (directory.join("nvml"), directory.join("watchers"));
        // In this order, so that the GPUs stay watched while the change waits for other workers.
        if let Access::SwitchingMode(_, patience) = access {
            let held =
                vec![lock(&workers, File::try_lock, patience)?, lock(&watchers, File::try_lock, patience)?];
            return Ok(Self { _held: held, gpu, ..Self::default() });
        }
        let limit = if let Access::Relieving = access { Duration::ZERO } else { limit };
        // As long as a mode change's start and its call may take.
        let workers = lock(&workers, File::try_lock_shared, 2 * limit)?;
        if let Access::Watching | Access::Relieving = access {
            let held = vec![lock(&watchers, File::try_lock_shared, limit)?];
            let knock = on_opening_of(&watchers).ok();
            workers.unlock().map_err(|cause| NvmlError::Worker(cause.to_string()))?;
            return Ok(Self { _held: held, contested: Some(workers), knock, gpu });
        }
        Ok(Self { _held: vec![workers], gpu, ..Self::default() })
    }

    /// Sleeps until the worker has written. It is `ResourceBusy` if a mode change is waiting for the worker's end.
    pub(super) fn await_answer(&self, worker: BorrowedFd<'_>, deadline: Instant) -> io::Result<()> {
        let must_glance = self.contested.is_some() && self.knock.is_none();
        loop {
            if self.must_make_way() {
                return Err(ErrorKind::ResourceBusy.into());
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            let pause = if must_glance { left.min(GLANCE) } else { left };
            let sources = [worker].into_iter().chain(self.knock.as_ref().map(AsFd::as_fd));
            let mut sources = Vec::from_iter(sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            match poll(&mut sources, pause.try_into().ok().as_ref()) {
                Ok(_) if !sources[0].revents().is_empty() => return Ok(()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            if let Some(knock) = &self.knock {
                let _ = rustix::io::read(knock, &mut [0; 512]);
            }
        }
    }

    fn must_make_way(&self) -> bool {
        self.contested.as_ref().is_some_and(|file| file.try_lock_shared().is_err() || file.unlock().is_err())
    }
}

fn on_opening_of(path: &Path) -> io::Result<OwnedFd> {
    let events = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, path, inotify::WatchFlags::OPEN)?;
    Ok(events)
}

fn lock(
    path: &Path,
    attempt: fn(&File) -> Result<(), TryLockError>,
    limit: Duration,
) -> Result<File, NvmlError> {
    let failed = |cause| NvmlError::Worker(format!("cannot lock {}: {cause}", path.display()));
    // Read-only, since it may become the worker's standard output.
    let file = File::options()
        .create(true)
        .append(true)
        .open(path)
        .and_then(|_| File::open(path))
        .map_err(failed)?;
    let start = Instant::now();
    loop {
        match attempt(&file) {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
            Err(TryLockError::WouldBlock) if start.elapsed() >= limit => return Err(NvmlError::Busy(limit)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(3)),
        }
    }
}
