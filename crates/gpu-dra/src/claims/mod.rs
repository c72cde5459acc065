//! Prepare and unprepare.
//!
//! Each call first waits: for the claim's lock, the API server and the node. The kubelet may cancel it
//! there, and nothing has changed. The changes then run on a thread that owns the lock and always finishes.

mod channels;
mod files;
mod holdings;
mod ledger;
mod locks;
mod partitions;
mod plan;
mod record;

use std::sync::Arc;
use std::time::Duration;

pub use files::ClaimFiles;
use kubelet_plugin::{ClaimError, ClaimRef, Claims, OwnNode, PreparedDevice};
pub use ledger::{Ledger, StateError};
use locks::Lock;
pub use partitions::MODE_PATIENCE;
use plan::{Planner, Refusal};
pub use record::{HeldDevice, Record, Stage};
use tokio::sync::watch;

use crate::imex;
use crate::node::{DeviceNode, Node};
use crate::plugin::NodeState;
use crate::specs;

/// The kubelet gives a call 45 s, and a reason is more use to the user than a timeout.
const FIRST_LOOK_LIMIT: Duration = Duration::from_secs(30);
const LABELS_LIMIT: Duration = Duration::from_secs(5);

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
    #[error("the driver hit a bug; its log has the details")]
    Bug,
}

pub struct Preparer {
    pub node_name: String,
    /// Whether partitions are made for claims.
    pub on_demand: bool,
    pub claims: Claims,
    pub own_node: OwnNode,
    pub node: watch::Receiver<NodeState>,
    pub files: Arc<ClaimFiles>,
}

impl kubelet_plugin::Driver for Preparer {
    type Error = Error;

    async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Error> {
        // Before the API read, so that an unprepare can't slip in and be undone.
        let lock = self.files.ledger.lock_claim(&claim.uid).await?;
        let earlier = self.files.usable_record(&claim.uid)?;
        let allocation = self.claims.allocation(claim).await;
        let node = self.node().await?;
        node.check_has_cuda().map_err(|cause| Error::Unavailable(cause.to_string()))?;

        let boot_id = self.files.boot_id();
        let planner = Planner {
            node_name: &self.node_name,
            boot_id: &boot_id,
            catalogue: node.catalogue(),
            on_demand: self.on_demand,
        };
        let mut record = match (allocation, earlier) {
            // What this boot has prepared already does not depend on the API server.
            (Err(ClaimError::Unreachable(_)), Some(earlier)) if earlier.boot_id == boot_id => {
                planner.renew(earlier)?
            }
            (allocation, earlier) => planner.plan(claim, &allocation?, earlier)?,
        };
        if record.channels().next().is_some() {
            self.resolve_channels(&mut record, &node).await?;
        }
        let prepared = record.devices.iter().map(|device| PreparedDevice {
            request: device.request.clone(),
            pool: device.pool(&self.node_name).into(),
            device: device.name.clone(),
            cdi_ids: specs::claim::cdi_ids(&record, device),
            share_id: device.share_id.clone(),
        });
        let prepared = prepared.collect();
        self.change(lock, move |files| files.prepare(record, &node)).await.map(|()| prepared)
    }

    async fn unprepare(&self, claim: &ClaimRef) -> Result<(), Error> {
        let (lock, uid) = (self.files.ledger.lock_claim(&claim.uid).await?, claim.uid.clone());
        let mut record = self.files.usable_record(&uid)?;
        let node = match record.as_mut().filter(|record| !record.on_demand().is_empty()) {
            Some(record) => {
                record.enter_boot(&self.files.boot_id());
                match self.node().await {
                    Err(error) if record.has_something_to_undo() => return Err(error),
                    // Without a driver, a MIG mode that we switched on is left for the next claim to switch off.
                    node => node.ok(),
                }
            }
            None => None,
        };
        self.change(lock, move |files| files.unprepare(&uid, record, node.as_deref())).await
    }
}

impl Preparer {
    async fn node(&self) -> Result<Arc<Node>, Error> {
        let mut states = self.node.clone();
        let _ = tokio::time::timeout(
            FIRST_LOOK_LIMIT,
            states.wait_for(|state| !matches!(state, NodeState::Unknown)),
        )
        .await;
        match &*states.borrow() {
            NodeState::Ready(node) => Ok(node.clone()),
            NodeState::Unavailable(reason) => Err(Error::Unavailable(reason.clone())),
            NodeState::Unknown => Err(Error::Unavailable("the plugin is still looking for them".into())),
        }
    }

    /// Checks the record's channels against the fabric as it is now, and fills in their nodes.
    async fn resolve_channels(&self, record: &mut Record, node: &Arc<Node>) -> Result<(), Error> {
        let mut metadata = self.own_node.metadata.clone();
        let _ = tokio::time::timeout(LABELS_LIMIT, metadata.wait_for(Option::is_some)).await;
        let labels = metadata.borrow().as_ref().map(|node| node.labels.clone());
        let labels = labels.ok_or(channels::ChannelError::LabelsUnknown)?;
        let asked = node.clone();
        let fabric = tokio::task::spawn_blocking(move || channels::fabric_now(&asked))
            .await
            .map_err(|_| Error::Bug)?;
        for channel in record.devices.iter_mut().filter_map(|device| device.channel.as_mut()) {
            channels::check_clique(&channel.pool, &fabric, imex::declared_pool(&labels))?;
            let major = channels::major_of(channel.number, node.inventory.channels)?;
            channel.nodes =
                specs::edits::only_nodes(node, &[DeviceNode::channel(major, channel.number)]).device_nodes;
        }
        Ok(())
    }

    async fn change(
        &self,
        lock: Lock,
        work: impl FnOnce(&ClaimFiles) -> Result<(), StateError> + Send + 'static,
    ) -> Result<(), Error> {
        let (files, span) = (self.files.clone(), tracing::Span::current());
        let finished = tokio::task::spawn_blocking(move || {
            let _held = (lock, span.enter());
            work(&files)
        });
        Ok(finished.await.map_err(|_| Error::Bug)??)
    }
}
