//! The lock files in `locks/`, which are all empty.
//!
//! Locks are taken in this order: the claim's, then its GPUs' sorted by UUID, then a PCI device's, then any other.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};

use crate::error::{Error, at};
use crate::file_lock::{Lock, open_file};

const CLAIMS: &str = "claims";

#[derive(Clone)]
pub struct Locks {
    /// The NVML worker processes keep their lock files in this directory too.
    pub directory: PathBuf,
}

impl Locks {
    /// Waits for the lock that serialises all work on one claim. Dropping the future cancels the wait.
    pub async fn claim(&self, uid: &str) -> Result<Lock, Error> {
        wait(Duration::from_millis(20), || self.try_claim(uid)).await
    }

    pub fn try_claim(&self, uid: &str) -> Result<Option<Lock>, Error> {
        self.take(CLAIMS, |file| Lock::name_if_free(file, uid))
    }

    /// Waits to become the owner: the one plugin instance on the node that publishes devices and cleans up.
    pub async fn ownership(&self) -> Result<Lock, Error> {
        wait(Duration::from_millis(250), || self.try_ownership()).await
    }

    pub fn try_ownership(&self) -> Result<Option<Lock>, Error> {
        self.take("owner", Lock::if_free)
    }

    pub fn takeover(&self) -> Result<Lock, Error> {
        self.take("takeover", Lock::wait)
    }

    pub fn base_spec(&self) -> Result<Lock, Error> {
        self.take("base-spec", Lock::wait)
    }

    /// Serialises the calls to Fabric Manager.
    pub fn fabric(&self) -> Result<Lock, Error> {
        self.take("fabric", Lock::wait)
    }

    pub fn known_gpus(&self) -> Result<Lock, Error> {
        self.take("known-gpus", Lock::wait)
    }

    /// Creates the claims' lock file ahead of time, because unprepare must work on a full disk.
    pub(crate) fn reserve(&self) {
        let _ = self.take(CLAIMS, Ok);
    }

    fn take<T>(&self, name: &str, lock: impl FnOnce(File) -> io::Result<T>) -> Result<T, Error> {
        let path = self.directory.join(name);
        open_file(&path).and_then(lock).map_err(at(&path))
    }
}

async fn wait(
    longest_pause: Duration,
    attempt: impl Fn() -> Result<Option<Lock>, Error>,
) -> Result<Lock, Error> {
    let pauses =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(1)).with_max_delay(longest_pause);
    let attempt = || std::future::ready(attempt().transpose().ok_or(()));
    let Ok(lock) = attempt.retry(pauses.without_max_times()).await else {
        unreachable!("the tries never run out")
    };
    lock
}
