//! The simulator's error type.

/// Why a node could not be made or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request makes no sense.
    #[error("{0}")]
    Refused(String),
    /// The node's files could not be read or written.
    #[error("cannot use {0} as a simulated node: {1}")]
    Io(std::path::PathBuf, std::io::Error),
}
