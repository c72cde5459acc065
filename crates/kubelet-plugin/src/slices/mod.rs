//! Keeps a node's ResourceSlices as the driver wants them.

mod changes;
mod layout;

use std::convert::Infallible;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
pub use layout::Pool;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::describe;

const SYNC_LIMIT: Duration = Duration::from_secs(30);
/// Also bounds the writes if another writer disagrees.
const PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// Publishes one pool, named as its node. Run only one for each driver and node.
///
/// A starting kubelet wipes its node's slices, so they are watched and restored. At rest it only watches.
pub struct Publisher {
    slices: Api<ResourceSlice>,
    nodes: Api<Node>,
    driver: String,
    node: String,
    /// Specs that the server stored in another form, as sent and as stored. Writing them again
    /// would never end.
    rewritten: Vec<(ResourceSliceSpec, ResourceSliceSpec)>,
}

impl Publisher {
    /// A publisher for this driver on this node.
    pub fn new(client: &Client, driver: &str, node: &str) -> Self {
        let (slices, nodes) = (Api::all(client.clone()), Api::all(client.clone()));
        Self { slices, nodes, driver: driver.into(), node: node.into(), rewritten: Vec::new() }
    }

    /// Follows `pool` for good. While that is `None`, the stored slices stay as they are.
    pub async fn run(mut self, mut pool: watch::Receiver<Option<Pool>>) -> Infallible {
        let events = watcher(self.slices.clone(), watcher::Config::default().fields(&self.selector()));
        let mut events = std::pin::pin!(events.default_backoff());
        let mut pause = PAUSE;
        loop {
            // Events only say when to look. What counts is a fresh list, which is never behind our writes.
            while events.next().now_or_never().is_some() {}
            let wanted = pool.borrow_and_update().as_ref().map(|pool| pool.slices(&self.driver, &self.node));
            if let Some(wanted) = wanted
                && let Err(cause) = self.sync_in_time(&wanted).await
            {
                tracing::warn!("cannot publish ResourceSlices, trying again in {pause:?}: {cause}");
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
                continue;
            }
            pause = PAUSE;
            sleep(pause).await;
            tokio::select! {
                Ok(()) = pool.changed() => {}
                event = events.next() => if let Some(Err(error)) = event {
                    tracing::debug!("the watch on ResourceSlices starts again: {error}");
                }
            }
        }
    }

    async fn sync_in_time(&mut self, wanted: &[(String, ResourceSliceSpec)]) -> Result<(), String> {
        let outcome = timeout(SYNC_LIMIT, self.sync(wanted)).await;
        outcome.map_err(|_| format!("no answer within {SYNC_LIMIT:?}"))?.map_err(|error| describe(&error))
    }

    async fn sync(&mut self, wanted: &[(String, ResourceSliceSpec)]) -> kube::Result<()> {
        self.rewritten.retain(|(sent, _)| wanted.iter().any(|(_, spec)| spec == sent));
        let stored = self.slices.list(&ListParams::default().fields(&self.selector())).await?.items;
        let as_stored =
            |spec| self.rewritten.iter().find(|(sent, _)| sent == spec).map_or(spec, |(_, stored)| stored);
        let changes = changes::between(stored, wanted, as_stored);

        for slice in changes.delete {
            let unchanged = Preconditions { uid: slice.uid(), resource_version: slice.resource_version() };
            self.slices.delete(&slice.name_any(), &DeleteParams::default().preconditions(unchanged)).await?;
        }
        if changes.write.is_empty() {
            return Ok(());
        }
        let owner = self.owner().await?;
        for mut slice in changes.write {
            slice.metadata.owner_references = Some(vec![owner.clone()]);
            self.write(slice).await?;
        }
        let devices: usize = wanted.iter().map(|(_, spec)| spec.devices.as_ref().map_or(0, Vec::len)).sum();
        tracing::info!(devices, slices = wanted.len(), "published");
        Ok(())
    }

    async fn write(&mut self, slice: ResourceSlice) -> kube::Result<()> {
        let answer = match slice.resource_version() {
            Some(_) => self.slices.replace(&slice.name_any(), &PostParams::default(), &slice).await?,
            None => self.slices.create(&PostParams::default(), &slice).await?,
        };
        if answer.spec != slice.spec {
            tracing::warn!("the API server altered slice {}; is a feature gate off?", slice.name_any());
            let [sent, stored] = [slice.spec, answer.spec].map(|spec| changes::at_generation(&spec, 0));
            self.rewritten.retain(|(earlier, _)| *earlier != sent);
            self.rewritten.push((sent, stored));
        }
        Ok(())
    }

    /// Read before each write, since a recreated Node has a new UID.
    async fn owner(&self) -> kube::Result<OwnerReference> {
        Ok(OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.node.clone(),
            uid: self.nodes.get_metadata(&self.node).await?.uid().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        })
    }

    fn selector(&self) -> String {
        format!("spec.driver={},spec.nodeName={}", self.driver, self.node)
    }
}
