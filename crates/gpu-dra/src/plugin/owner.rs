//! What only one of a node's plugin pods may do: publish, label, repartition and clean up.

use std::convert::Infallible;
use std::sync::Arc;

use kubelet_plugin::{OwnNode, Pool, Publisher, Status};
use tokio::sync::watch;

use super::NodeState;
use super::layouts::{Layouts, Policy};
use super::retention::Retention;
use super::upkeep::Upkeep;
use crate::Fatal;
use crate::claims::ClaimFiles;

pub struct Owner {
    pub server: Status,
    pub publisher: Publisher,
    pub layouts: Layouts,
    pub labels_clique: bool,
    pub files: Arc<ClaimFiles>,
    pub retention: Arc<Retention>,
}

impl Owner {
    /// Waits for its turn, and then runs until it is dropped.
    pub async fn run(self, node: watch::Receiver<NodeState>) -> Result<Infallible, Fatal> {
        // Devices that the kubelet can't prepare would only attract pods that never start.
        self.server.registered().await;
        let _ownership = self.files.ledger.lock_ownership().await?;
        tracing::info!("this instance now publishes and cleans up");

        let (pool, wanted) = watch::channel(None);
        let offer = offer(node.clone(), self.layouts.own_node.clone(), self.layouts.policy.clone(), pool);
        let labels = super::labels::run(node.clone(), self.layouts.own_node.clone());
        tokio::select! {
            never = self.publisher.run(wanted) => Ok(never),
            failure = offer => failure,
            failure = labels, if self.labels_clique => failure,
            failure = self.layouts.run(node.clone()) => failure,
            failure = Upkeep::new(self.files, self.retention).run(node) => failure,
        }
    }
}

/// The slices are a function of the node's state and the operator's wishes.
async fn offer(
    mut node: watch::Receiver<NodeState>,
    mut own_node: OwnNode,
    policy: Policy,
    pool: watch::Sender<Option<Pool>>,
) -> Result<Infallible, Fatal> {
    loop {
        let layout = own_node
            .metadata
            .borrow_and_update()
            .as_ref()
            .map(|node| policy.layout(&node.annotations).unwrap_or_default());
        let wanted = match (&*node.borrow_and_update(), layout) {
            (NodeState::Unknown, _) | (_, None) => None,
            (NodeState::Unavailable(_), _) => Some(Pool::default()),
            (NodeState::Ready(node), Some(layout)) => {
                Some(node.catalogue().pool(|gpu| policy.usage(&layout, gpu)))
            }
        };
        pool.send_if_modified(|current| std::mem::replace(current, wanted) != *current);
        tokio::select! {
            changed = node.changed() => changed.map_err(|_| "the node's monitor has stopped")?,
            changed = own_node.metadata.changed() => changed?,
        }
    }
}
