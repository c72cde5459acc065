//! Watches the plugin's own Node object, and writes the driver's labels and conditions on it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::request::{RequestError, Step};

const WRITE_LIMIT: Duration = Duration::from_secs(5);

/// The parts of a Node that a plugin reacts to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeMetadata {
    /// The Node's labels.
    pub labels: BTreeMap<String, String>,
    /// The Node's annotations.
    pub annotations: BTreeMap<String, String>,
    /// The resources whose capacity is 0. A device plugin that was removed leaves such resources behind.
    pub empty_resources: Vec<String>,
    /// The message of each condition whose status is `True`, by the condition's type.
    pub true_conditions: BTreeMap<String, String>,
}

/// A watch on the plugin's own Node. It receives no events about other Nodes.
#[derive(Clone)]
pub struct OwnNode {
    /// The latest state. `None` until the Node has been read.
    pub metadata: watch::Receiver<Option<NodeMetadata>>,
    nodes: Api<Node>,
    driver: String,
    name: String,
}

impl OwnNode {
    /// Starts the watch on the current runtime.
    pub fn watch(client: &Client, driver: &str, name: &str) -> Self {
        let (latest, metadata) = watch::channel(None);
        let nodes = client::watch(Api::<Node>::all(client.clone()), &format!("metadata.name={name}"))
            .applied_objects();
        tokio::spawn(nodes.for_each(move |node| {
            match node.map(|node| {
                let capacity = node.status.iter().flat_map(|status| &status.capacity).flatten();
                let empty = capacity.filter(|(_, amount)| amount.0 == "0").map(|(name, _)| name.clone());
                let (labels, annotations) = (node.labels().clone(), node.annotations().clone());
                let conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
                let true_conditions = conditions
                    .filter(|condition| condition.status == "True")
                    .map(|condition| (condition.type_.clone(), condition.message.clone().unwrap_or_default()))
                    .collect();
                Some(NodeMetadata { labels, annotations, empty_resources: empty.collect(), true_conditions })
            }) {
                Ok(now) => drop(latest.send_if_modified(|known| std::mem::replace(known, now) != *known)),
                Err(error) if latest.borrow().is_none() => {
                    tracing::warn!("cannot read this node's annotations: {error}")
                }
                Err(error) => tracing::debug!("the watch on this node starts again: {error}"),
            }
            std::future::ready(())
        }));
        Self { metadata, nodes: Api::all(client.clone()), driver: driver.into(), name: name.into() }
    }

    /// Removes extended resources from the Node's status.
    pub async fn remove_resources(&self, names: &[String]) -> Result<(), RequestError> {
        let gone = BTreeMap::from_iter(names.iter().map(|name| (name, ())));
        let patch = Patch::Merge(json!({"status": {"capacity": gone, "allocatable": gone}}));
        let as_driver = self.as_driver();
        let request = self.nodes.patch_status(&self.name, &as_driver, &patch);
        Step::RemoveNodeResources.run_within(WRITE_LIMIT, request).await.map(drop)
    }

    /// Sets one condition of the Node, which is `True` if it has a `message`. Call it only for a change.
    pub async fn set_condition(
        &self,
        kind: &str,
        reason: &str,
        message: Option<&str>,
    ) -> Result<(), RequestError> {
        let now = Time(Timestamp::now());
        let condition = json!({
            "type": kind, "status": if message.is_some() { "True" } else { "False" }, "reason": reason,
            "message": message.unwrap_or_default(), "lastHeartbeatTime": now, "lastTransitionTime": now,
        });
        let (patch, as_driver) =
            (Patch::Strategic(json!({"status": {"conditions": [condition]}})), self.as_driver());
        let request = self.nodes.patch_status(&self.name, &as_driver, &patch);
        Step::SetNodeCondition.run_within(WRITE_LIMIT, request).await.map(drop)
    }

    /// Changes single labels or annotations with a merge patch of the Node's `metadata`. A `null` removes an entry.
    pub async fn patch_metadata(&self, metadata: Value) -> Result<(), RequestError> {
        let (patch, as_driver) = (Patch::Merge(json!({"metadata": metadata})), self.as_driver());
        let request = self.nodes.patch(&self.name, &as_driver, &patch);
        Step::LabelNode.run_within(WRITE_LIMIT, request).await.map(drop)
    }

    fn as_driver(&self) -> PatchParams {
        PatchParams { field_manager: Some(self.driver.clone()), ..Default::default() }
    }

    /// Replaces the driver's labels on the Node, by server-side apply. A label that the driver set earlier is
    /// removed, unless another field manager also sets it.
    pub async fn set_labels(&self, labels: &BTreeMap<String, String>) -> Result<(), RequestError> {
        let metadata =
            ObjectMeta { name: Some(self.name.clone()), labels: Some(labels.clone()), ..Default::default() };
        let (patch, as_driver) =
            (Patch::Apply(Node { metadata, ..Default::default() }), PatchParams::apply(&self.driver).force());
        let request = self.nodes.patch(&self.name, &as_driver, &patch);
        Step::LabelNode.run_within(WRITE_LIMIT, request).await.map(drop)
    }
}
