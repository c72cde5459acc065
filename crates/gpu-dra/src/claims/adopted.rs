//! What the ledger notes of a takeover.
//!
//! ```text
//! checkpoint.json  the Go driver's claims
//! adopted.json     which of those have become records
//! ```

use std::fs;

use serde::{Deserialize, Serialize};

use super::ledger::{at, remove, replace};
use super::{Ledger, StateError};

#[derive(Default, Serialize, Deserialize)]
struct Adopted {
    /// Of the checkpoint that they came from.
    checksum: String,
    claims: Vec<String>,
}

impl Ledger {
    pub fn go_checkpoint(&self) -> std::path::PathBuf {
        self.directory.join("checkpoint.json")
    }

    pub fn awaits_takeover(&self) -> bool {
        self.go_checkpoint().exists() && self.read_adopted().is_none()
    }

    /// If the Go driver has run again since a takeover, another is due.
    pub fn forget_other_takeover(&self, checksum: &str) -> Result<(), StateError> {
        let is_other = self.read_adopted().is_some_and(|adopted| adopted.checksum != checksum);
        if is_other { remove(&self.directory.join("adopted.json")) } else { Ok(()) }
    }

    pub fn note_takeover(&self, checksum: String, claims: Vec<String>) -> Result<(), StateError> {
        let (path, adopted) = (self.directory.join("adopted.json"), Adopted { checksum, claims });
        let write = || replace(&path, &serde_json::to_vec(&adopted)?, true);
        write().map_err(at(&path))
    }

    /// The UIDs of the claims that were the Go driver's.
    pub fn adopted(&self) -> Vec<String> {
        self.read_adopted().unwrap_or_default().claims
    }

    /// Removes the Go driver's files once its last claim has ended. If it came back, they would mislead it.
    pub(super) fn conclude_takeover(&self) -> Result<(), StateError> {
        if self.read_adopted().is_none_or(|adopted| adopted.claims.iter().any(|uid| self.has(uid))) {
            return Ok(());
        }
        let files = ["nvidia-cdi-hook", "checkpoint.json", "adopted.json"];
        files.iter().try_for_each(|name| remove(&self.directory.join(name)))
    }

    fn read_adopted(&self) -> Option<Adopted> {
        serde_json::from_slice(&fs::read(self.directory.join("adopted.json")).ok()?).ok()
    }
}
