//! What only one of a node's plugin pods may do: watch health, publish, label, repartition, enforce and clean up.

use std::convert::Infallible;
use std::sync::Arc;

use kubelet_plugin::{Publisher, Status};
use tokio::sync::watch;

use super::enforcement::Enforcement;
use super::health::Watcher;
use super::layouts::Layouts;
use super::offer::Offering;
use super::retention::Retention;
use super::takeover::Takeover;
use super::upkeep::Upkeep;
use super::{labels, maintenance};
use crate::Fatal;
use crate::claims::Preparer;

pub struct Owner {
    pub preparer: Arc<Preparer>,
    pub publisher: Publisher,
    pub offering: Offering,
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
        let watch_and_offer = async {
            let _watching = match self.watcher {
                Some(watcher) => Some(watcher.start().await?),
                None => None,
            };
            self.offering.run(&self.preparer, pool).await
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
