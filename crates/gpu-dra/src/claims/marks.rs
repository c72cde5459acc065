//! What the ledger notes of claims besides their records.
//!
//! ```text
//! ended/<claim UID>  a mark: the kubelet is done with the claim, and its release is not finished
//! checkpoint.json    the Go driver's claims
//! adopted.json       which of those have become records
//! ```

use std::fs::{self, File};

use serde::{Deserialize, Serialize};

use super::ledger::{at, list, remove, replace, sync_parent};
use super::{Ledger, StateError};

#[derive(Default, Serialize, Deserialize)]
struct Adopted {
    /// Of the checkpoint that they came from.
    checksum: String,
    claims: Vec<String>,
}

impl Ledger {
    pub(super) fn mark_ended(&self, uid: &str) -> Result<(), StateError> {
        let mark = self.ended_path(uid);
        if mark.exists() {
            return Ok(());
        }
        // A second name for the record needs no free inode.
        let made = File::create(&mark)
            .map(drop)
            .or_else(|error| fs::hard_link(self.record_path(uid), &mark).or(Err(error)));
        made.and_then(|()| sync_parent(&mark)).map_err(at(&mark))
    }

    pub fn is_ended(&self, uid: &str) -> bool {
        self.ended_path(uid).exists()
    }

    pub fn ended(&self) -> Result<Vec<String>, StateError> {
        list(&self.directory.join("ended"))
    }

    /// Returns whether it was marked.
    pub(super) fn unmark_ended(&self, uid: &str) -> Result<bool, StateError> {
        let mark = self.ended_path(uid);
        // A mark that came back after a power cut would end the claim's next life.
        let unmark = || fs::remove_file(&mark).and_then(|()| sync_parent(&mark)).map_err(at(&mark));
        if mark.exists() { unmark().map(|()| true) } else { Ok(false) }
    }

    fn ended_path(&self, uid: &str) -> std::path::PathBuf {
        self.directory.join("ended").join(uid)
    }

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
