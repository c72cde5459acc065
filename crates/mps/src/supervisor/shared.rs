//! The state that the supervisor's threads share.

use std::collections::BTreeMap;
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::options::Options;
use crate::Directory;

/// What the threads share.
pub(super) struct Shared {
    pub(super) directory: Directory,
    pub(super) options: Options,
    /// The channel that wakes each ID's worker.
    workers: Mutex<BTreeMap<String, SyncSender<()>>>,
}

impl Shared {
    pub(super) fn new(directory: Directory, options: Options) -> Self {
        Self { directory, options, workers: Mutex::default() }
    }

    pub(super) fn workers(&self) -> MutexGuard<'_, BTreeMap<String, SyncSender<()>>> {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Unregisters a worker, unless its spec has reappeared. The check holds the lock, so that no spec is
    /// left without a worker.
    pub(super) fn retire(&self, id: &str) -> bool {
        let mut workers = self.workers();
        matches!(self.directory.spec(id), Ok(None)) && workers.remove(id).is_some()
    }
}
