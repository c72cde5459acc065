//! When an old library volume may go.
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
    /// Old volumes of the round before. A runtime takes a moment to read a new base spec, so a
    /// volume's claims are listed one round late.
    noticed: Mutex<HashSet<String>>,
}

impl Retention {
    /// `directory` has the volumes.
    pub fn new(directory: PathBuf, store: Store) -> Self {
        Self { directory, store, noticed: Mutex::default() }
    }

    /// A volume is about to be current, perhaps again, so any claim may come to use it.
    pub fn revive(&self, volume: &str) {
        let mut noticed = self.noticed.lock().unwrap_or_else(PoisonError::into_inner);
        noticed.remove(volume);
        let _ = self.store.retired_volumes.forget(volume);
    }

    /// Removes the old volumes that no claim can be using. Returns whether any is left.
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

    /// A list that is missing or damaged is made anew, which can only keep the volume longer.
    fn users(&self, volume: &str) -> Result<Vec<String>, Fatal> {
        if let Some(users) = self.store.retired_volumes.claims_of(volume) {
            return Ok(users);
        }
        let users = self.store.claims.uids()?;
        self.store.retired_volumes.note(volume, &users)?;
        Ok(users)
    }
}
