//! File locks that coordinate NVML workers across processes.
//!
//! Any other client that has a GPU open blocks a change of its MIG mode. So a worker locks one byte for each
//! GPU that it opens, in one of two files: `nvml` for workers that run to completion, and `watchers` for
//! workers that a mode change can preempt. A mode change locks its GPU's byte in both files, so it never
//! waits for work on other GPUs.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify;
use rustix::io::Errno;

use super::ranges::{Bytes, Mode, RangeLocks};
use crate::types::{NvmlError, PciAddress};

/// How often a preemptible worker checks for a waiting mode change when it has no inotify watch.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long an [`Access::Yielding`] worker runs before it can be preempted. Most finish sooner.
const READING_GRACE: Duration = Duration::from_secs(1);
/// File locks have no timeout, so a busy lock is polled.
const LOCK_RETRIES: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(3)).without_max_times();

const WORKERS_FILE: &str = "nvml";
const PREEMPTIBLE_FILE: &str = "watchers";
/// Locked by each worker that changes a GPU.
const CHANGE: Bytes = Bytes::one(0);
/// Locked by every worker, even if it has no GPU open.
const DRIVER: Bytes = Bytes::one(1);
const FIRST_GPU: i64 = 2;
const WHOLE_NODE: Bytes = Bytes::from(1);

/// What a worker does, which decides the locks that it takes.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// Reads, and runs to completion.
    Reading,
    /// Reads, and is preempted by a MIG mode change after [`READING_GRACE`].
    Yielding,
    /// Reads indefinitely, and is preempted by a MIG mode change at once.
    Monitoring,
    /// Like `Monitoring`, while the previous monitor still runs. Never waits for a lock, because the mode
    /// change that holds the lock may be waiting for the previous monitor.
    ReplacingMonitor,
    /// Changes the GPU with this UUID. Readers may run at the same time.
    Changing(&'a str),
    /// Changes this GPU's MIG mode, or resets the GPU. Waits up to this long for other workers to close the GPU.
    SwitchingMode(&'a str, Duration),
    /// Like `SwitchingMode`, but waits until the node has no other worker.
    SwitchingModeAlone(&'a str, Duration),
}

impl<'a> Access<'a> {
    /// The UUID of the GPU that the worker changes.
    pub(super) fn gpu(self) -> Option<&'a str> {
        match self {
            Self::Reading | Self::Yielding | Self::Monitoring | Self::ReplacingMonitor => None,
            Self::Changing(gpu) | Self::SwitchingMode(gpu, _) | Self::SwitchingModeAlone(gpu, _) => Some(gpu),
        }
    }
}

/// The locks of one worker.
#[derive(Default)]
pub(crate) struct NvmlGuard {
    workers: Option<RangeLocks>,
    preemptible_locks: Option<RangeLocks>,
    /// For a worker that changes its only GPU: the locks' directory, and that GPU's byte.
    only_gpu: Option<(PathBuf, Bytes)>,
    /// For a preemptible worker: the bytes of the workers' file that a mode change would lock, and when to
    /// start checking them.
    preemptible: Option<(Vec<Bytes>, Instant)>,
    /// Becomes readable when the `watchers` file is opened, as a mode change does after locking the workers'
    /// file.
    inotify: Option<OwnedFd>,
    /// The GPU's own lock, which the worker inherits. A change can continue in the kernel after the worker or
    /// its parent is killed, and the next editor must wait for it to end.
    pub(super) gpu: Option<File>,
}

impl NvmlGuard {
    /// Takes the locks for `access`. `only` lists the GPUs that the worker opens, and `None` means all.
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
        // A mode change may take `limit` to start NVML, and `limit` again for its call.
        let limit = if let Access::ReplacingMonitor = access { Duration::ZERO } else { 2 * limit };
        let mut guard = Self { gpu, ..Self::default() };
        match access {
            Access::Reading => guard.workers = Some(lock(&workers, &[(Mode::Shared, &all)], limit)?),
            Access::Changing(_) => {
                if let Some(&[address]) = only {
                    guard.only_gpu = Some((directory.into(), byte_of(address)));
                }
                guard.workers =
                    Some(lock(&workers, &[(Mode::Shared, &all), (Mode::Shared, &[CHANGE])], limit)?);
            }
            Access::SwitchingMode(_, timeout) | Access::SwitchingModeAlone(_, timeout) => {
                let own = if let Access::SwitchingMode(..) = access { gpus } else { vec![WHOLE_NODE] };
                // Lock the workers' file first, so that the GPU stays monitored while the change waits for
                // other workers.
                let first = [(Mode::Shared, &[CHANGE, DRIVER][..]), (Mode::Exclusive, &own)];
                guard.workers = Some(lock(&workers, &first, timeout)?);
                guard.preemptible_locks = Some(lock(&preemptible, &[(Mode::Exclusive, &own)], timeout)?);
            }
            Access::Yielding | Access::Monitoring | Access::ReplacingMonitor => {
                let workers = guard.workers.insert(lock(&workers, &[(Mode::Shared, &all)], limit)?);
                guard.preemptible_locks = Some(lock(&preemptible, &[(Mode::Shared, &all)], limit)?);
                // A short read polls instead, because inotify instances are scarce.
                let grace = if let Access::Yielding = access { READING_GRACE } else { Duration::ZERO };
                guard.inotify = grace.is_zero().then(|| on_opening_of(&preemptible).ok()).flatten();
                workers.release().map_err(|cause| NvmlError::Worker(cause.to_string()))?;
                guard.preemptible = Some((all, Instant::now() + grace));
            }
        }
        Ok(guard)
    }

    /// Gives an [`Access::Changing`] worker the locks of [`Access::SwitchingMode`]. Returns false if the worker has
    /// several GPUs open, because two such workers would wait for each other.
    pub(super) fn begin_mode_change(&mut self, timeout: Duration) -> Result<bool, NvmlError> {
        let Some(((directory, own), workers)) = self.only_gpu.as_ref().zip(self.workers.as_ref()) else {
            return Ok(false);
        };
        wait_for_lock(&directory.join(WORKERS_FILE), timeout, || workers.try_set(Mode::Exclusive, *own))?;
        self.preemptible_locks =
            Some(lock(&directory.join(PREEMPTIBLE_FILE), &[(Mode::Exclusive, &[*own])], timeout)?);
        Ok(true)
    }

    /// Lets other workers open the GPU again.
    pub(super) fn end_mode_change(&mut self) -> Result<(), NvmlError> {
        self.preemptible_locks = None;
        let shared = self.only_gpu.as_ref().zip(self.workers.as_ref());
        shared.map_or(Ok(()), |((directory, own), workers)| {
            workers.try_set(Mode::Shared, *own).map_err(|cause| failed(directory, cause.into()))
        })
    }

    /// Blocks until the worker has written. Fails with `ResourceBusy` if a mode change is waiting for this
    /// worker to end.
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

    /// Lets a preempted monitor collect its last answers.
    pub(super) fn disable_preemption(&mut self) {
        self.preemptible = None;
    }

    /// Whether another worker is changing a GPU. The driver may block all other calls meanwhile.
    pub(super) fn is_any_gpu_changing(&self) -> bool {
        self.workers.as_ref().is_some_and(|file| file.would_wait(Mode::Exclusive, CHANGE))
    }

    /// Whether a mode change is running on this GPU, or is waiting for preempted workers to end.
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

/// Takes all of the ranges at once, and holds none while waiting.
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
