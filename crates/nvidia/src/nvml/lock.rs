//! File locks by which the workers of several processes keep out of each other's way.
//!
//! Any other client that has a GPU open blocks a change of its MIG mode. So a worker locks one byte for each GPU
//! that it opens, in one of two files: that of the workers which run to their end, or that of the watchers, which
//! make way. A mode change locks its GPU's byte in both, and so waits for nothing that is about other GPUs.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify;
use rustix::io::Errno;

use super::ranges::{Bytes, Mode, RangeLocks};
use crate::types::{NvmlError, PciAddress};

/// How soon a watcher notices that it is in the way, where inotify does not tell it.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Most readings end within this time, so none makes way before.
const READING_GRACE: Duration = Duration::from_secs(1);
/// File locks have no timeout, so a busy lock is polled.
const LOCK_RETRIES: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(3)).without_max_times();

const WORKERS_FILE: &str = "nvml";
const PREEMPTIBLE_FILE: &str = "watchers";
/// Locked by each worker that changes a GPU.
const CHANGE: Bytes = Bytes::one(0);
/// Locked by every worker, also by one that has no GPU open.
const DRIVER: Bytes = Bytes::one(1);
const FIRST_GPU: i64 = 2;
const WHOLE_NODE: Bytes = Bytes::from(1);

/// What a worker needs to have to itself.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// Nothing.
    Reading,
    /// Nothing. If it is slow, it makes way for a mode change.
    Yielding,
    /// Nothing, and for good. It makes way for a mode change.
    Monitoring,
    /// The same, beside an earlier watch. A mode change may be waiting for that one, so this does not wait.
    ReplacingMonitor,
    /// One GPU, by its UUID.
    Changing(&'a str),
    /// That GPU, with no other worker on it. It waits this long for that.
    SwitchingMode(&'a str, Duration),
    /// The same, with no other worker on the whole node.
    SwitchingModeAlone(&'a str, Duration),
}

impl<'a> Access<'a> {
    /// The UUID of the GPU that it changes.
    pub(super) fn gpu(self) -> Option<&'a str> {
        match self {
            Self::Reading | Self::Yielding | Self::Monitoring | Self::ReplacingMonitor => None,
            Self::Changing(gpu) | Self::SwitchingMode(gpu, _) | Self::SwitchingModeAlone(gpu, _) => Some(gpu),
        }
    }
}

/// The locks of one worker.
#[derive(Default)]
pub(super) struct NvmlGuard {
    workers: Option<RangeLocks>,
    _preemptible_locks: Option<RangeLocks>,
    /// A watcher leaves these bytes of the workers' file unlocked, and looks from then on whether a mode change has them.
    preemptible: Option<(Vec<Bytes>, Instant)>,
    /// Readable when it is worth looking: a mode change has that lock, and has come to the watchers'.
    inotify: Option<OwnedFd>,
    /// The worker inherits this one. A change may go on in the kernel after the worker or its parent
    /// was killed, and nobody must judge the GPU before that has ended.
    pub(super) gpu: Option<File>,
}

impl NvmlGuard {
    /// `only` are the GPUs that the worker opens, unless it opens all.
    pub(super) fn wait(
        directory: &Path,
        access: Access<'_>,
        only: Option<&[PciAddress]>,
        limit: Duration,
    ) -> Result<Self, NvmlError> {
        let gpu =
            access.gpu().map(|gpu| lock_gpu(&directory.join(format!("nvml-{gpu}")), limit)).transpose()?;
        let gpus = only.map_or(vec![WHOLE_NODE], |only| only.iter().copied().map(byte_of).collect());
        let all = [&gpus[..], &[DRIVER]].concat();
        let (workers, preemptible) = (directory.join(WORKERS_FILE), directory.join(PREEMPTIBLE_FILE));
        // As long as a mode change's start and its call may take.
        let limit = if let Access::ReplacingMonitor = access { Duration::ZERO } else { 2 * limit };
        let mut guard = Self { gpu, ..Self::default() };
        match access {
            Access::Reading => guard.workers = Some(lock(&workers, &[(Mode::Shared, &all)], limit)?),
            Access::Changing(_) => {
                guard.workers =
                    Some(lock(&workers, &[(Mode::Shared, &all), (Mode::Shared, &[CHANGE])], limit)?);
            }
            Access::SwitchingMode(_, timeout) | Access::SwitchingModeAlone(_, timeout) => {
                let own = if let Access::SwitchingMode(..) = access { gpus } else { vec![WHOLE_NODE] };
                // In this order, so that the GPU stays watched while the change waits for other workers.
                let first = [(Mode::Shared, &[CHANGE, DRIVER][..]), (Mode::Exclusive, &own)];
                guard.workers = Some(lock(&workers, &first, timeout)?);
                guard._preemptible_locks = Some(lock(&preemptible, &[(Mode::Exclusive, &own)], timeout)?);
            }
            Access::Yielding | Access::Monitoring | Access::ReplacingMonitor => {
                let workers = guard.workers.insert(lock(&workers, &[(Mode::Shared, &all)], limit)?);
                guard._preemptible_locks = Some(lock(&preemptible, &[(Mode::Shared, &all)], limit)?);
                // A reading is too short to be worth an inotify instance.
                let grace = if let Access::Yielding = access { READING_GRACE } else { Duration::ZERO };
                guard.inotify = grace.is_zero().then(|| on_opening_of(&preemptible).ok()).flatten();
                workers.release().map_err(|cause| NvmlError::Worker(cause.to_string()))?;
                guard.preemptible = Some((all, Instant::now() + grace));
            }
        }
        Ok(guard)
    }

    /// Sleeps until the worker has written. It is `ResourceBusy` if a mode change is waiting for the worker's end.
    pub(super) fn await_answer(&self, worker: BorrowedFd<'_>, deadline: Instant) -> io::Result<()> {
        let must_poll = self.preemptible.is_some() && self.inotify.is_none();
        loop {
            if self.is_preempted() {
                return Err(ErrorKind::ResourceBusy.into());
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            let pause = if must_poll { left.min(POLL_INTERVAL) } else { left };
            let sources = [worker].into_iter().chain(self.inotify.as_ref().map(AsFd::as_fd));
            let mut sources = Vec::from_iter(sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            match poll(&mut sources, pause.try_into().ok().as_ref()) {
                Ok(_) if !sources[0].revents().is_empty() => return Ok(()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            if let Some(inotify) = &self.inotify {
                let _ = rustix::io::read(inotify, &mut [0; 512]);
            }
        }
    }

    /// Lets a watcher that is about to make way collect its last answers.
    pub(super) fn disable_preemption(&mut self) {
        self.preemptible = None;
    }

    /// Whether another worker is changing a GPU. The driver may answer nobody else meanwhile.
    pub(super) fn is_any_gpu_changing(&self) -> bool {
        self.workers.as_ref().is_some_and(|file| file.would_wait(Mode::Exclusive, CHANGE))
    }

    /// Whether a mode change has this GPU, or is waiting for its watchers.
    pub(super) fn is_mode_changing(&self, gpu: PciAddress) -> bool {
        self.workers.as_ref().is_some_and(|file| file.would_wait(Mode::Shared, byte_of(gpu)))
    }

    fn is_preempted(&self) -> bool {
        self.workers.as_ref().zip(self.preemptible.as_ref()).is_some_and(|(file, (all, from))| {
            Instant::now() >= *from && all.iter().any(|bytes| file.would_wait(Mode::Shared, *bytes))
        })
    }
}

fn byte_of(gpu: PciAddress) -> Bytes {
    Bytes::one(FIRST_GPU + gpu.to_number())
}

fn on_opening_of(path: &Path) -> io::Result<OwnedFd> {
    let events = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, path, inotify::WatchFlags::OPEN)?;
    Ok(events)
}

/// Takes all of the ranges at once, and holds none while it waits.
fn lock(path: &Path, wanted: &[(Mode, &[Bytes])], limit: Duration) -> Result<RangeLocks, NvmlError> {
    let file = RangeLocks::open(path).map_err(|cause| failed(path, cause))?;
    wait_for_lock(path, limit, || file.try_all(wanted)).map(|()| file)
}

fn lock_gpu(path: &Path, limit: Duration) -> Result<File, NvmlError> {
    // Read-only, since it may become the worker's standard output.
    let file = File::options().create(true).append(true).open(path).and_then(|_| File::open(path));
    let file = file.map_err(|cause| failed(path, cause))?;
    wait_for_lock(path, limit, || file.try_lock()).map(|()| file)
}

fn wait_for_lock(
    path: &Path,
    limit: Duration,
    attempt: impl Fn() -> Result<(), TryLockError>,
) -> Result<(), NvmlError> {
    let start = Instant::now();
    let may_retry =
        |error: &TryLockError| matches!(error, TryLockError::WouldBlock) && start.elapsed() < limit;
    attempt.retry(LOCK_RETRIES).sleep(std::thread::sleep).when(may_retry).call().map_err(
        |error| match error {
            TryLockError::WouldBlock => NvmlError::Busy(limit),
            TryLockError::Error(cause) => failed(path, cause),
        },
    )
}

fn failed(path: &Path, cause: io::Error) -> NvmlError {
    NvmlError::Worker(format!("cannot lock {}: {cause}", path.display()))
}
