//! Pending releases. `ended/<claim UID>` exists while the kubelet is done with a claim but its release is unfinished.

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
        let path = self.directory.join(uid);
        if path.exists() {
            return Ok(());
        }
        // If the file can't be created, link to the record instead: a hard link needs no free inode.
        let link = |error| fs::hard_link(self.claims.record_path(uid), &path).or(Err(error));
        File::create(&path).map(drop).or_else(link).and_then(|()| sync_parent(&path)).map_err(at(&path))
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.directory.join(uid).exists()
    }

    pub fn uids(&self) -> Result<Vec<String>, Error> {
        list(&self.directory)
    }

    /// Removes a claim's pending release, and returns whether it had one.
    pub fn remove(&self, uid: &str) -> Result<bool, Error> {
        let path = self.directory.join(uid);
        // Sync the removal: if the file came back after a power cut, it would release a claim that was prepared again.
        let remove = || fs::remove_file(&path).and_then(|()| sync_parent(&path)).map_err(at(&path));
        if path.exists() { remove().map(|()| true) } else { Ok(false) }
    }
}
