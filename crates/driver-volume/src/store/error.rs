//! The error of a store operation.

use std::io;
use std::path::{Path, PathBuf};

/// A failed step, which left no half volume behind.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path}: {cause}")]
pub struct StoreError {
    /// What was being done.
    pub action: &'static str,
    /// The file that the action was on.
    pub path: PathBuf,
    /// The system's error.
    pub cause: io::Error,
}

pub(super) fn failed_to(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    let path = path.to_owned();
    move |cause| StoreError { action, path, cause }
}
