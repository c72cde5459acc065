//! How far the takeover from the Go driver has come.
//!
//! ```text
//! checkpoint.json  the Go driver's claims
//! adopted.json     which of those have become records
//! ```

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::claims::Claims;
use crate::error::{Error, at};
use crate::files::{remove, replace};

#[derive(Default, Serialize, Deserialize)]
struct Adopted {
    /// Of the checkpoint that the claims came from. This name would clash with the envelope's, so the file has none.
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

    pub fn is_due(&self) -> bool {
        self.go_checkpoint().exists() && self.read().is_none()
    }

    /// If the Go driver has run again since a takeover, its checkpoint differs, and another takeover is due.
    pub fn forget_unless_of(&self, checksum: &str) -> Result<(), Error> {
        let is_other = self.read().is_some_and(|adopted| adopted.checksum != checksum);
        if is_other { remove(&self.path()) } else { Ok(()) }
    }

    pub fn note(&self, checksum: String, claims: Vec<String>) -> Result<(), Error> {
        let write = || replace(&self.path(), &serde_json::to_vec(&Adopted { checksum, claims })?, true);
        write().map_err(at(&self.path()))
    }

    /// The UIDs of the claims that were the Go driver's.
    pub fn adopted(&self) -> Vec<String> {
        self.read().unwrap_or_default().claims
    }

    /// Removes the Go driver's files once its last claim has ended. If it came back, they would mislead it.
    pub fn conclude(&self) -> Result<(), Error> {
        if self.read().is_none_or(|adopted| adopted.claims.iter().any(|uid| self.claims.has(uid))) {
            return Ok(());
        }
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
