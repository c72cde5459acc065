//! Prepare and unprepare.
//!
//! Each call first waits: for the claim's lock, the API server and the node. The kubelet may cancel it
//! there, and nothing has changed. The changes then run on a thread that owns the lock and always finishes.

mod adopted;
mod channels;
mod checks;
pub mod containers;
mod files;
mod holdings;
mod janitor;
mod ledger;
mod locks;
mod marks;
mod partitions;
mod plan;
mod prepare;
mod record;
mod release;
mod salvage;
mod seal;
mod sharing;
mod status;

use std::sync::Arc;
use std::time::Duration;

use containers::Containers;
pub use files::ClaimFiles;
use kubelet_plugin::{ClaimError, Claims, OwnNode};
pub use ledger::{Ledger, StateError, replace};
use locks::Lock;
pub use partitions::FULL_EFFORT;
use plan::Refusal;
pub use record::{HeldDevice, HeldPartition, OnDemand, Pod, Record, Stage, Unreadable};
pub use seal::checksum;
pub use sharing::{GpuSettings, HeldMps, MPS_DIRECTORY, SharingPolicy};
use status::StatusQueue;
use tokio::sync::watch;

use crate::faults::Checked;
use crate::host::cri::CdiCheck;
use crate::node::{NodeSnapshot, NodeState};

/// The kubelet gives a call 45 s, and a reason is more use to the user than a timeout.
const FIRST_SCAN_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Claim(#[from] ClaimError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Channel(#[from] channels::ChannelError),
    #[error(transparent)]
    State(#[from] StateError),
    #[error("this node can't hand out GPUs now: {0}")]
    Unavailable(String),
    #[error(transparent)]
    Unusable(#[from] checks::Unusable),
    #[error("{0}")]
    CdiIsOff(String),
    #[error("its containers are still running")]
    StillRunning,
    #[error("what the claim had before is not yet released: {0}")]
    StillReleasing(Box<Error>),
    #[error("the driver hit a bug; its log has the details")]
    Bug,
}

pub struct Preparer {
    pub node_name: String,
    /// Whether partitions are made for claims.
    pub on_demand: bool,
    /// How long a prepare waits for a device that is held or unhealthy.
    pub device_wait_time: Duration,
    pub sharing: SharingPolicy,
    pub claims: Claims,
    pub statuses: StatusQueue,
    pub containers: Containers,
    /// `None` if the operator has turned it off.
    pub cdi_check: Option<Arc<CdiCheck>>,
    pub own_node: OwnNode,
    pub node: watch::Receiver<NodeState>,
    pub checked: watch::Receiver<Checked>,
    pub files: Arc<ClaimFiles>,
}

impl Preparer {
    async fn node(&self) -> Result<Arc<NodeSnapshot>, Error> {
        let mut states = self.node.clone();
        let _ = tokio::time::timeout(
            FIRST_SCAN_LIMIT,
            states.wait_for(|state| !matches!(state, NodeState::Unknown)),
        )
        .await;
        match &*states.borrow() {
            NodeState::Ready(node) => Ok(node.clone()),
            NodeState::Unavailable(reason) | NodeState::Maintenance(reason) => {
                Err(Error::Unavailable(reason.clone()))
            }
            NodeState::Unknown => Err(Error::Unavailable("the plugin is still scanning for them".into())),
        }
    }

    /// The claim stays locked until `work` has ended, even if the caller gives up.
    async fn change<T: Send + 'static>(
        &self,
        lock: &Arc<Lock>,
        work: impl FnOnce(&ClaimFiles) -> Result<T, StateError> + Send + 'static,
    ) -> Result<T, Error> {
        let (lock, files, span) = (lock.clone(), self.files.clone(), tracing::Span::current());
        let finished = tokio::task::spawn_blocking(move || {
            let _held = (lock, span.enter());
            work(&files)
        });
        Ok(finished.await.map_err(|_| Error::Bug)??)
    }
}
