//! Decides when an old library volume can be removed.
//!
//! CUDA loads libraries late, and a restarted container gets whichever volume is current. So a volume
//! that is replaced stays until every claim that existed at that moment is gone. `retired/<volume>`
//! lists those claims.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use process::Fatal;
use store::Store;

pub struct Retention {
    directory: PathBuf,
    store: Store,
    /// The volumes that were already old in the previous round. A container runtime takes a moment to read a new base
    /// spec, so a volume's claims are listed one round late.
    noticed: Mutex<HashSet<String>>,
}

impl Retention {
    /// `directory` is the directory that contains the volumes.
    pub fn new(directory: PathBuf, store: Store) -> Self {
        Self { directory, store, noticed: Mutex::default() }
    }

    /// Cancels a volume's retirement. It is about to become current, so any claim may come to use it.
    pub fn revive(&self, volume: &str) {
        let mut noticed = self.noticed.lock().unwrap_or_else(PoisonError::into_inner);
        noticed.remove(volume);
        let _ = self.store.retired_volumes.forget(volume);
    }

    /// Removes the old volumes that no claim can be using. Returns whether any old volume is left.
    pub fn collect(&self, current: &str) -> Result<bool, Fatal> {
        let mut noticed = self.noticed.lock().unwrap_or_else(PoisonError::into_inner);
        let volumes = driver_volume::Store::open(&self.directory)?;
        let mut any_is_left = false;
        for volume in volumes.names()?.into_iter().filter(|volume| volume != current) {
            // The other pod of a rollout may be serving a volume that this one would not choose.
            if volumes.is_in_use(&volume) {
                noticed.remove(&volume);
                let _ = self.store.retired_volumes.forget(&volume);
            } else if !noticed.insert(volume.clone())
                && !self.users(&volume)?.iter().any(|uid| self.store.claims.has(uid))
                && volumes.remove(&volume)?
            {
                tracing::info!(volume, "removed an old library volume");
                noticed.remove(&volume);
                self.store.retired_volumes.forget(&volume)?;
                continue;
            }
            any_is_left = true;
        }
        Ok(any_is_left)
    }

    /// Returns the claims that may use a retired volume. A missing or damaged list is rebuilt from the current claims,
    /// which can only keep the volume longer.
    fn users(&self, volume: &str) -> Result<Vec<String>, Fatal> {
        if let Some(users) = self.store.retired_volumes.claims_of(volume) {
            return Ok(users);
        }
        let users = self.store.claims.uids()?;
        self.store.retired_volumes.note(volume, &users)?;
        Ok(users)
    }
}
