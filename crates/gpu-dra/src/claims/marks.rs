//! `ended/<claim UID>` marks that the kubelet is done with a claim, and that its release is not finished.

use std::fs::{self, File};

use super::ledger::{at, list, sync_parent};
use super::{Ledger, StateError};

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
}
