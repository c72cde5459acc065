//! When an old library volume may go.
//!
//! CUDA loads libraries late, and a restarted container gets whichever volume is current. So a volume
//! that is replaced stays until every claim that existed at that moment is gone. `retired/<volume>`
//! lists those claims.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use driver_volume::Store;

use crate::Fatal;
use crate::claims::Ledger;

pub struct Retention {
    lists: PathBuf,
    store: PathBuf,
    ledger: Ledger,
    /// Old volumes of the round before. A runtime takes a moment to read a new base spec, so a
    /// volume's claims are listed one round late.
    noticed: Mutex<HashSet<String>>,
}

impl Retention {
    pub fn new(lists: PathBuf, store: PathBuf, ledger: Ledger) -> Self {
        Self { lists, store, ledger, noticed: Mutex::default() }
    }

    /// A volume is about to be current, perhaps again, so any claim may come to use it.
    pub fn revive(&self, volume: &str) {
        let mut noticed = self.noticed.lock().unwrap_or_else(PoisonError::into_inner);
        noticed.remove(volume);
        let _ = fs::remove_file(self.lists.join(volume));
    }

    /// Removes the old volumes that no claim can be using. Returns whether any is left.
    pub fn collect(&self, current: &str) -> Result<bool, Fatal> {
        let mut noticed = self.noticed.lock().unwrap_or_else(PoisonError::into_inner);
        let store = Store::open(&self.store)?;
        let mut any_is_left = false;
        for volume in store.names()?.into_iter().filter(|volume| volume != current) {
            // The other pod of a rollout may be serving a volume that this one would not choose.
            if store.is_in_use(&volume) {
                noticed.remove(&volume);
                let _ = fs::remove_file(self.lists.join(&volume));
            } else if !noticed.insert(volume.clone())
                && !self.users(&volume)?.iter().any(|uid| self.ledger.has(uid))
                && store.remove(&volume)?
            {
                tracing::info!(volume, "removed an old library volume");
                noticed.remove(&volume);
                fs::remove_file(self.lists.join(volume))?;
                continue;
            }
            any_is_left = true;
        }
        Ok(any_is_left)
    }

    /// A list that is missing or damaged is made anew, which can only keep the volume longer.
    fn users(&self, volume: &str) -> Result<Vec<String>, Fatal> {
        let path = self.lists.join(volume);
        if let Some(users) = fs::read(&path).ok().and_then(|list| serde_json::from_slice(&list).ok()) {
            return Ok(users);
        }
        let users = self.ledger.uids()?;
        let written =
            fs::create_dir_all(&self.lists).and_then(|()| fs::write(&path, serde_json::to_vec(&users)?));
        written.map(|()| users).map_err(|cause| format!("cannot write {}: {cause}", path.display()).into())
    }
}
