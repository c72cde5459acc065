//! What only one of a node's plugin pods may do: watch health, publish, label, repartition, enforce and clean up.

use std::convert::Infallible;
use std::sync::Arc;

use kubelet_plugin::{Publisher, Status};
use tokio::sync::watch;

use super::enforcement::Enforcement;
use super::health::Watcher;
use super::layouts::Layouts;
use super::mps_pod::MpsPod;
use super::pool::PoolBuilder;
use super::retention::Retention;
use super::takeover::Takeover;
use super::upkeep::SpecKeeper;
use super::{labels, maintenance, migration};
use crate::Fatal;
use crate::claims::Preparer;
use crate::faults::Checked;

pub struct Owner {
    pub client: kube::Client,
    pub mps_pod: Option<MpsPod>,
    pub removes_device_plugin_resources: bool,
    pub go_driver_namespaces: Vec<String>,
    pub preparer: Arc<Preparer>,
    pub publisher: Publisher,
    pub pool_builder: PoolBuilder,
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
            if let Some(lock) = files.ledger.try_lock_ownership()? {
                return Ok(lock);
            }
            self.watcher.iter().for_each(|watcher| drop(watcher.checked.send_replace(Checked::Elsewhere)));
            files.ledger.lock_ownership().await
        };
        let ownership = tokio::select! {
            lock = turn => Arc::new(lock?),
            Some(never) = async { Some(self.watcher.as_ref()?.fault_list.follow().await) } => match never {},
        };
        tracing::info!("this instance now publishes and cleans up");

        let (pool, wanted) = watch::channel(None);
        let watch_and_offer = async {
            let _watching = match self.watcher {
                Some(watcher) => Some(watcher.start().await?),
                None => None,
            };
            self.pool_builder.run(&self.preparer, pool).await
        };
        tokio::select! {
            never = self.publisher.run(wanted) => Ok(never),
            never = self.preparer.clone().tidy_up() => Ok(never),
            never = self.takeover.warn_if_it_returns() => Ok(never),
            Some(never) = async { Some(self.mps_pod?.keep_current().await) } => Ok(never),
            never = migration::delete_mps_deployments(&self.preparer, &self.client, &self.go_driver_namespaces) => Ok(never),
            failure = migration::remove_device_plugin_resources(&self.preparer), if self.removes_device_plugin_resources => failure,
            failure = watch_and_offer => failure,
            failure = self.enforcement.run(self.preparer.clone(), ownership.clone()) => failure,
            failure = labels::run(node.clone(), own_node.clone()), if self.labels_clique => failure,
            failure = self.layouts.run(node.clone()) => failure,
            failure = maintenance::run(node.clone(), files.clone(), containers.proc.clone()) => failure,
            failure = SpecKeeper::new(files.clone(), self.retention).run(node.clone()) => failure,
        }
    }
}
