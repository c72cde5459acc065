//! The progress of the takeover from the Go driver.
//!
//! ```text
//! checkpoint.json  the Go driver's claims
//! adopted.json     the claims in it that were converted to records
//! ```

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::claims::Claims;
use crate::error::{Error, at};
use crate::files::{remove, remove_tree, replace};

#[derive(Default, Serialize, Deserialize)]
struct Adopted {
    /// The checksum of the Go driver's checkpoint. This field would clash with the envelope's `checksum`, so the file
    /// has no envelope.
    checksum: String,
    claims: Vec<String>,
}

#[derive(Clone)]
pub struct Takeover {
    pub(crate) directory: PathBuf,
    pub(crate) claims: Claims,
}

impl Takeover {
    pub fn go_checkpoint(&self) -> PathBuf {
        self.directory.join("checkpoint.json")
    }

    /// Where the Go driver keeps its device metadata files.
    pub fn go_metadata(&self) -> PathBuf {
        self.directory.join("dra-device-metadata")
    }

    pub fn is_due(&self) -> bool {
        self.go_checkpoint().exists() && self.read().is_none()
    }

    /// Forgets a takeover that was made from a different checkpoint. If the checksum differs, the Go driver has run
    /// again, and another takeover is due.
    pub fn reset_if_checkpoint_changed(&self, checksum: &str) -> Result<(), Error> {
        let is_other = self.read().is_some_and(|adopted| adopted.checksum != checksum);
        if is_other { remove(&self.path()) } else { Ok(()) }
    }

    pub fn note(&self, checksum: String, claims: Vec<String>) -> Result<(), Error> {
        let write = || replace(&self.path(), &serde_json::to_vec(&Adopted { checksum, claims })?, true);
        write().map_err(at(&self.path()))
    }

    /// The UIDs of the claims that were taken over from the Go driver.
    pub fn adopted(&self) -> Vec<String> {
        self.read().unwrap_or_default().claims
    }

    /// Removes the Go driver's files once its last claim is released. They would mislead the Go driver if it were
    /// reinstalled.
    pub fn conclude(&self) -> Result<(), Error> {
        if self.read().is_none_or(|adopted| adopted.claims.iter().any(|uid| self.claims.has(uid))) {
            return Ok(());
        }
        remove_tree(&self.go_metadata())?;
        let files = ["nvidia-cdi-hook", "checkpoint.json", "adopted.json"];
        files.iter().try_for_each(|name| remove(&self.directory.join(name)))
    }

    fn read(&self) -> Option<Adopted> {
        serde_json::from_slice(&std::fs::read(self.path()).ok()?).ok()
    }

    fn path(&self) -> PathBuf {
        self.directory.join("adopted.json")
    }
}
