//! One request to the API server, and how it can fail.

use client::describe;
use std::sync::Arc;
use std::time::Duration;

/// What a request to the API server was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Listing the cluster's ResourceClaims.
    ListClaims,
    /// Listing the driver's ResourceSlices.
    ListSlices,
    /// Reading the API server's version.
    ReadVersion,
    /// Creating a ResourceSlice as a dry run, to see which fields the API server keeps.
    DryRunSlice,
    /// Creating or updating a ResourceSlice.
    WriteSlice,
    /// Deleting a ResourceSlice.
    DeleteSlice,
    /// Reading the Node that owns the ResourceSlices.
    ReadNode,
    /// Setting a condition of the Node.
    SetNodeCondition,
    /// Setting the Node's labels or annotations.
    LabelNode,
    /// Removing extended resources from the Node's status.
    RemoveNodeResources,
}

/// A request to the API server failed. The message is only the cause, so that callers can add their own context.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RequestError {
    /// The API server did not answer before the deadline.
    #[error("no answer in time")]
    Timeout {
        /// What the request was for.
        step: Step,
    },
    /// The connection failed, or the API server returned an error.
    #[error("{}", describe(source))]
    Failed {
        /// What the request was for.
        step: Step,
        /// The client's error.
        source: Arc<kube::Error>,
    },
}

impl RequestError {
    /// Whether the same call may succeed later. False if the API server rejected the request itself, as RBAC or
    /// validation does.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Timeout { .. } => true,
            Self::Failed { source, .. } => match &**source {
                kube::Error::Api(status) => is_retryable_status(status.code),
                _ => true,
            },
        }
    }
}

/// A 404 counts too: a proxy, or an API server that is still starting, returns it for any path.
pub(crate) fn is_retryable_status(code: u16) -> bool {
    matches!(code, 404 | 409 | 429 | 500..)
}

impl Step {
    /// Awaits a request, and names this step in its error.
    pub(crate) async fn run<T>(
        self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, RequestError> {
        request.await.map_err(|error| RequestError::Failed { step: self, source: Arc::new(error) })
    }

    /// Like [`Step::run`], with a time limit.
    pub(crate) async fn run_within<T>(
        self,
        limit: Duration,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, RequestError> {
        tokio::time::timeout(limit, self.run(request))
            .await
            .unwrap_or(Err(RequestError::Timeout { step: self }))
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_error_has_its_step_and_cause_and_says_whether_to_retry() {
        for (code, is_retryable) in [(403, false), (422, false), (409, true), (503, true)] {
            let status = kube::core::Status { code, message: "no".into(), ..Default::default() };
            let request = async { Err::<(), _>(kube::Error::Api(status.into())) };
            let error = Step::LabelNode.run(request).await.unwrap_err();
            assert!(
                matches!(error, RequestError::Failed { step: Step::LabelNode, .. })
                    && error.source().is_some()
            );
            assert_eq!((error.to_string(), error.is_retryable()), (format!("no ({code})"), is_retryable));
        }
        let silence = Step::ListClaims.run_within::<()>(Duration::from_secs(1), std::future::pending());
        let error = silence.await.unwrap_err();
        assert_eq!((&*error.to_string(), error.is_retryable()), ("no answer in time", true));
    }
}
