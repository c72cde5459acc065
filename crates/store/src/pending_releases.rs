//! `ended/<claim UID>` marks a claim that the kubelet is done with, and whose release is not finished.

use std::fs::{self, File};
use std::path::PathBuf;

use crate::claims::Claims;
use crate::error::{Error, at};
use crate::files::{list, sync_parent};

#[derive(Clone)]
pub struct PendingReleases {
    pub(crate) directory: PathBuf,
    pub(crate) claims: Claims,
}

impl PendingReleases {
    pub fn add(&self, uid: &str) -> Result<(), Error> {
        let mark = self.directory.join(uid);
        if mark.exists() {
            return Ok(());
        }
        // A hard link to the record needs no free inode.
        let link = |error| fs::hard_link(self.claims.record_path(uid), &mark).or(Err(error));
        File::create(&mark).map(drop).or_else(link).and_then(|()| sync_parent(&mark)).map_err(at(&mark))
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.directory.join(uid).exists()
    }

    pub fn uids(&self) -> Result<Vec<String>, Error> {
        list(&self.directory)
    }

    /// Returns whether the claim's release was pending.
    pub fn remove(&self, uid: &str) -> Result<bool, Error> {
        let mark = self.directory.join(uid);
        // Synced, since a mark that came back after a power cut would end the claim after its next prepare.
        let unmark = || fs::remove_file(&mark).and_then(|()| sync_parent(&mark)).map_err(at(&mark));
        if mark.exists() { unmark().map(|()| true) } else { Ok(false) }
    }
}
