//! Why pools could not be published.

use crate::request::RequestError;

/// Why the stored ResourceSlices could not be made equal to the pools.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PublishError {
    /// A request to the API server failed. The changes before it were made.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// A pool breaks a rule of the API, so its slices were left as they are. The other pools were published.
    #[error("{problem}")]
    InvalidPool {
        /// The pool's name.
        pool: String,
        /// The rule, and the slice or device that breaks it.
        problem: String,
    },
}

impl PublishError {
    /// Whether publishing the same pools may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Request(error) if error.is_retryable())
    }
}
