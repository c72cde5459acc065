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
    /// How to wake the keeper of each ID.
    keepers: Mutex<BTreeMap<String, SyncSender<()>>>,
}

impl Shared {
    pub(super) fn new(directory: Directory, options: Options) -> Self {
        Self { directory, options, keepers: Mutex::default() }
    }

    pub(super) fn keepers(&self) -> MutexGuard<'_, BTreeMap<String, SyncSender<()>>> {
        self.keepers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets a keeper go, unless its wish is back. Under the lock, so that no wish is left without one.
    pub(super) fn retire(&self, id: &str) -> bool {
        let mut keepers = self.keepers();
        matches!(self.directory.spec(id), Ok(None)) && keepers.remove(id).is_some()
    }
}
