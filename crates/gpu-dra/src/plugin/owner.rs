//! What only one of a node's plugin pods may do: watch health, publish, label, repartition, enforce and clean up.

use std::convert::Infallible;
use std::sync::Arc;

use kubelet_plugin::{Pool, Publisher, Status};
use tokio::sync::watch;

use super::enforcement::Enforcement;
use super::health::Watcher;
use super::layouts::{Layouts, Policy};
use super::retention::Retention;
use super::takeover::Takeover;
use super::upkeep::Upkeep;
use super::{Faults, NodeState, labels, maintenance};
use crate::Fatal;
use crate::claims::Preparer;
use crate::devices::Site;
use crate::layout::Layout;
use crate::node::Node;

pub struct Owner {
    pub preparer: Arc<Preparer>,
    pub publisher: Publisher,
    pub layouts: Layouts,
    pub labels_clique: bool,
    pub retention: Arc<Retention>,
    pub takeover: Takeover,
    /// `None` with health checks off.
    pub watcher: Option<Watcher>,
    pub enforcement: Enforcement,
}

impl Owner {
    /// Waits for its turn, and then runs until it is dropped.
    pub async fn run(self, server: Status) -> Result<Infallible, Fatal> {
        let Preparer { files, node, own_node, containers, .. } = &*self.preparer;
        let turn = async {
            // Devices that the kubelet can't prepare would only attract pods that never start.
            server.registered().await;
            files.ledger.lock_ownership().await
        };
        let ownership = tokio::select! {
            lock = turn => Arc::new(lock?),
            Some(never) = async { Some(self.watcher.as_ref()?.register.follow().await) } => match never {},
        };
        tracing::info!("this instance now publishes and cleans up");

        let (pool, wanted) = watch::channel(None);
        let policy = self.layouts.policy.clone();
        let watch_and_offer = async {
            let _watching = match self.watcher {
                Some(watcher) => Some(watcher.start().await?),
                None => None,
            };
            offer(&self.preparer, policy, pool).await
        };
        tokio::select! {
            never = self.publisher.run(wanted) => Ok(never),
            never = self.preparer.clone().tidy_up() => Ok(never),
            never = self.takeover.warn_if_it_returns() => Ok(never),
            failure = watch_and_offer => failure,
            failure = self.enforcement.run(self.preparer.clone(), ownership.clone()) => failure,
            failure = labels::run(node.clone(), own_node.clone()), if self.labels_clique => failure,
            failure = self.layouts.run(node.clone()) => failure,
            failure = maintenance::run(node.clone(), files.clone(), containers.proc.clone()) => failure,
            failure = Upkeep::new(files.clone(), self.retention).run(node.clone()) => failure,
        }
    }
}

/// The slices are a function of the node's state, its faults and the operator's wishes.
async fn offer(
    preparer: &Preparer,
    policy: Policy,
    pool: watch::Sender<Option<Pool>>,
) -> Result<Infallible, Fatal> {
    let (mut states, mut faults) = (preparer.node.clone(), preparer.faults.clone());
    let mut metadata = preparer.own_node.metadata.clone();
    loop {
        let layout = metadata
            .borrow_and_update()
            .as_ref()
            .map(|node| policy.layout(&node.annotations).unwrap_or_default());
        let known = faults.borrow_and_update().clone();
        let wanted = match (&*states.borrow_and_update(), layout) {
            (NodeState::Unknown, _) | (_, None) => None,
            (NodeState::Unavailable(_) | NodeState::Maintenance(_), _) => Some(Pool::default()),
            (NodeState::Ready(node), Some(layout)) => Some(pool_of(node, &known, &policy, &layout)),
        };
        pool.send_if_modified(|current| std::mem::replace(current, wanted) != *current);
        tokio::select! {
            changed = states.changed() => changed.map_err(|_| "the node's monitor has stopped")?,
            changed = metadata.changed() => changed?,
            Ok(()) = faults.changed() => {}
        }
    }
}

/// A GPU that does not answer stays in the pool only with a taint that says so.
fn pool_of(node: &Node, faults: &Faults, policy: &Policy, layout: &Layout) -> Pool {
    let is_tainted_whole = |uuid: &str| faults.iter().any(|fault| fault.site == Site::whole(uuid));
    let tainted = node.unresponsive.iter().filter(|gpu| is_tainted_whole(&gpu.uuid));
    let mut gpus: Vec<_> =
        node.inventory.gpus.iter().chain(tainted).map(|gpu| (gpu, policy.usage(layout, gpu))).collect();
    gpus.sort_by_key(|(gpu, _)| gpu.minor);
    node.catalogue().pool(&gpus, |site| faults.taints(site))
}
