//! What only one of a node's plugin pods may do: publish and clean up.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use driver_volume::Stamp;
use kubelet_plugin::{Pool, Publisher, Status};
use tokio::sync::watch;

use super::NodeState;
use super::retention::Retention;
use crate::claims::ClaimFiles;
use crate::{Fatal, devices};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);

/// Waits for its turn, and then runs until it is dropped.
pub async fn run(
    server: Status,
    publisher: Publisher,
    node: watch::Receiver<NodeState>,
    files: Arc<ClaimFiles>,
    retention: Arc<Retention>,
) -> Result<Infallible, Fatal> {
    // Devices that the kubelet can't prepare would only attract pods that never start.
    server.registered().await;
    let _ownership = files.ledger.lock_ownership().await?;
    tracing::info!("this instance now publishes and cleans up");

    let (pool, wanted) = watch::channel(None);
    let upkeep = Upkeep { files, retention, restored_at: None, reported: Vec::new() };
    tokio::select! {
        never = publisher.run(wanted) => Ok(never),
        failure = offer(node.clone(), pool) => failure,
        failure = upkeep.run(node) => failure,
    }
}

/// The slices are a function of the node's state.
async fn offer(
    mut node: watch::Receiver<NodeState>,
    pool: watch::Sender<Option<Pool>>,
) -> Result<Infallible, Fatal> {
    loop {
        let wanted = match &*node.borrow_and_update() {
            NodeState::Unknown => None,
            NodeState::Unavailable(_) => Some(Pool::default()),
            NodeState::Ready(node) => Some(Pool::new(devices::published(&node.inventory))),
        };
        pool.send_if_modified(|current| std::mem::replace(current, wanted) != *current);
        node.changed().await.map_err(|_| "the node's monitor has stopped")?;
    }
}

struct Upkeep {
    files: Arc<ClaimFiles>,
    retention: Arc<Retention>,
    /// How the base spec looked when the claims' specs were last checked. Whatever empties the CDI
    /// directory takes that file too, so one `stat` stands in for one for each claim.
    restored_at: Option<Stamp>,
    reported: Vec<String>,
}

impl Upkeep {
    async fn run(mut self, node: watch::Receiver<NodeState>) -> Result<Infallible, Fatal> {
        loop {
            let state = node.borrow().clone();
            self = tokio::task::spawn_blocking(move || self.round(&state)).await?;
            tokio::time::sleep(UPKEEP_INTERVAL).await;
        }
    }

    fn round(mut self, state: &NodeState) -> Self {
        let mut failures = Vec::new();
        if let NodeState::Ready(node) = state {
            // An old volume may go only when no new container can get it.
            let synced = self.files.base.sync(node).map_err(Fatal::from);
            failures.extend(synced.and_then(|()| self.retention.collect(node.volume.name())).err());
        }
        if !self.restored_at.as_ref().is_some_and(Stamp::is_current) {
            let (stamp, before) = (self.files.base.stamp(), failures.len());
            match self.files.ledger.uids() {
                Ok(uids) => failures
                    .extend(uids.iter().filter_map(|uid| Some(self.files.restore_spec(uid).err()?.into()))),
                Err(error) => failures.push(error.into()),
            }
            self.restored_at = (failures.len() == before).then_some(stamp);
        }
        let failures: Vec<_> = failures.iter().map(ToString::to_string).collect();
        failures
            .iter()
            .filter(|failure| !self.reported.contains(failure))
            .for_each(|failure| tracing::warn!("{failure}"));
        Self { reported: failures, ..self }
    }
}
