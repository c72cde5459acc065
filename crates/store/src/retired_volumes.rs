//! `retired/<volume>` lists the claims that existed when a library volume was replaced, as a bare JSON array.

use std::fs;
use std::path::PathBuf;

use crate::error::{Error, at};
use crate::files::remove;

#[derive(Clone)]
pub struct RetiredVolumes {
    pub(crate) directory: PathBuf,
}

impl RetiredVolumes {
    /// Returns `None` if the list is missing or damaged.
    pub fn claims_of(&self, volume: &str) -> Option<Vec<String>> {
        serde_json::from_slice(&fs::read(self.directory.join(volume)).ok()?).ok()
    }

    pub fn note(&self, volume: &str, claims: &[String]) -> Result<(), Error> {
        let path = self.directory.join(volume);
        fs::create_dir_all(&self.directory)
            .and_then(|()| fs::write(&path, serde_json::to_vec(claims)?))
            .map_err(at(&path))
    }

    pub fn forget(&self, volume: &str) -> Result<(), Error> {
        remove(&self.directory.join(volume))
    }
}
