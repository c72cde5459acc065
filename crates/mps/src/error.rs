//! The crate's error type.

use std::path::PathBuf;
use std::time::Duration;

/// A failed operation on the MPS directory.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is invalid. Retrying does not help.
    #[error("{0}")]
    Invalid(String),
    /// A step on a file failed.
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io {
        /// The step.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: std::io::Error,
    },
    /// A withdrawn daemon has not ended yet.
    #[error("the MPS daemon {0} has not ended within {1:?}; if its server is stuck on the GPU, reset that")]
    Lingering(String, Duration),
}
