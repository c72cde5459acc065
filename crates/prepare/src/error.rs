//! Why a claim can't be prepared or released.

use kubelet_plugin::ClaimError;
use process::Fatal;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Claim(#[from] ClaimError),
    /// The claim asks for something that this node can't provide. Retrying does not help.
    #[error("{0}")]
    Refused(Fatal),
    /// A GPU refused a change. Each retry may interrupt the health monitor.
    #[error("{0}")]
    Gpu(Fatal),
    /// A daemon that the claim needs does not start or stop.
    #[error("{0}")]
    Daemon(Fatal),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Spec(#[from] node::specs::Error),
    #[error("this node can't hand out GPUs now: {0}")]
    Unavailable(String),
    #[error(transparent)]
    Unusable(#[from] Unusable),
    #[error("{0}")]
    CdiIsOff(String),
    #[error("the claim was unprepared meanwhile")]
    Unprepared,
    #[error("its containers are still running: {0}")]
    StillRunning(String),
    #[error("what the claim had before is not yet released: {0}")]
    StillReleasing(Box<Error>),
    #[error("the driver hit a bug; its log has the details")]
    Bug,
}

/// Why no container may start on a device for now.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("{0} has become unhealthy: {1}. Recreate the pod, so that it gets another")]
    Unhealthy(String, String),
    #[error("{0} can't be used now: {1}")]
    NotNow(String, String),
}

impl From<model::plan::Refusal> for Error {
    fn from(refusal: model::plan::Refusal) -> Self {
        Self::Refused(refusal.into())
    }
}

impl From<cdi::FileError> for Error {
    fn from(cause: cdi::FileError) -> Self {
        Self::Spec(cause.into())
    }
}
