//! Labels the Node with its NVLink clique, from which the controller builds the pools of IMEX channels.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use kubelet_plugin::OwnNode;
use model::imex::{self, CHANNELS_LABEL, CLIQUE_LABEL, NOT_READY_LABEL};
use node::NodeState;
use nvidia::Fabric;
use process::Fatal;
use tokio::sync::watch;

/// The pause after each write or failure. It also limits the write rate if another labeller disagrees.
const PAUSE: Duration = Duration::from_secs(2);

/// The labels stay when the plugin stops, so that a restart moves no pool.
pub async fn run(mut states: watch::Receiver<NodeState>, mut own_node: OwnNode) -> Result<Infallible, Fatal> {
    let mut reported = String::new();
    loop {
        let present = own_node.metadata.borrow_and_update().as_ref().map(|metadata| metadata.labels.clone());
        let is_declared = present.as_ref().is_some_and(|labels| imex::declared_pool(labels).is_some());
        let wanted = wanted(&states.borrow_and_update(), is_declared);
        if let Some((wanted, present)) =
            wanted.zip(present).filter(|(wanted, present)| !is_met(wanted, present))
        {
            match own_node.set_labels(&wanted).await.map_err(|error| error.to_string()) {
                Ok(()) => {
                    tracing::info!(now = ?wanted.get(CLIQUE_LABEL), before = ?present.get(CLIQUE_LABEL), "labelled the clique")
                }
                Err(cause) if cause == reported => {}
                Err(cause) => {
                    tracing::warn!("cannot label this node with its clique: {cause}");
                    reported = cause;
                }
            }
            tokio::time::sleep(PAUSE).await;
            continue;
        }
        tokio::select! {
            changed = states.changed() => changed?,
            changed = own_node.metadata.changed() => changed?,
        }
    }
}

/// Returns the labels that the Node should have, or `None` while the node's state is unknown. A node that is not ready
/// leaves its pool by losing its clique label. A domain label belongs to someone else and stays, so such a node gets
/// the not-ready label instead.
fn wanted(state: &NodeState, is_declared: bool) -> Option<BTreeMap<String, String>> {
    let not_ready = Some(BTreeMap::from_iter(is_declared.then(|| (NOT_READY_LABEL.into(), "true".into()))));
    let node = match state {
        NodeState::Unknown => return None,
        NodeState::Unavailable(_) | NodeState::Maintenance(_) => return not_ready,
        NodeState::Ready(node) => node,
    };
    let clique = match node.fabric() {
        Fabric::Ready(clique) => clique,
        Fabric::Absent => return Some(BTreeMap::new()),
        Fabric::Starting | Fabric::Broken(_) => return not_ready,
    };
    let channels = node.inventory.channels.map_or(0, |channels| channels.count);
    Some([(CLIQUE_LABEL.into(), clique), (CHANNELS_LABEL.into(), channels.to_string())].into())
}

/// Whether the Node has the wanted labels. A clique label without the channels label was set by someone else, and is
/// left alone.
fn is_met(wanted: &BTreeMap<String, String>, present: &BTreeMap<String, String>) -> bool {
    wanted.iter().all(|(key, value)| present.get(key) == Some(value))
        && [CHANNELS_LABEL, NOT_READY_LABEL].iter().all(|key| wanted.get(*key) == present.get(*key))
}
