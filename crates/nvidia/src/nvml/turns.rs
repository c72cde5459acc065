//! File locks by which the workers of several processes keep out of each other's way.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use super::NvmlError;

/// What a worker needs to have to itself.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// Nothing.
    Reading,
    /// One GPU, by its UUID.
    Changing(&'a str),
    /// All of NVML too, since any other client blocks a mode change. It waits this long for that.
    SwitchingMode(&'a str, Duration),
}

/// The locks of one worker.
#[derive(Default)]
pub(super) struct Turn {
    _nvml: Option<File>,
    /// The worker inherits this one. A change may go on in the kernel after the worker or its parent
    /// was killed, and nobody must judge the GPU before that has ended.
    pub(super) gpu: Option<File>,
}

impl Turn {
    pub(super) fn wait(directory: &Path, access: Access<'_>, limit: Duration) -> Result<Self, NvmlError> {
        let gpu = match access {
            Access::Reading => None,
            Access::Changing(gpu) | Access::SwitchingMode(gpu, _) => {
                Some(lock(&directory.join(format!("nvml-{gpu}")), File::try_lock, limit)?)
            }
        };
        let nvml = match access {
            Access::SwitchingMode(_, patience) => lock(&directory.join("nvml"), File::try_lock, patience)?,
            // As long as a mode change's start and its call may take.
            _ => lock(&directory.join("nvml"), File::try_lock_shared, 2 * limit)?,
        };
        Ok(Self { _nvml: Some(nvml), gpu })
    }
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
