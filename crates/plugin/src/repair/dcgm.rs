//! Pauses the GPU Operator's DCGM pods on this node, by the labels that their DaemonSets select.
//!
//! The paused value is its own record: whoever finds it while no reset is under way sets the label back.

use kubelet_plugin::{NodeMetadata, OwnNode, RequestError};
use serde_json::{Value, json};

/// Each label, and the name of the process in its pod that has the GPUs open.
const COMPONENTS: [(&str, &str); 2] = [
    ("nvidia.com/gpu.deploy.dcgm", "nv-hostengine"),
    ("nvidia.com/gpu.deploy.dcgm-exporter", "dcgm-exporter"),
];
const RUNNING: &str = "true";
const PAUSED: &str = "paused-for-gpu-reset";

/// Whether a label can stop the pod of a process with this name.
pub fn can_pause(process: &str, metadata: &NodeMetadata) -> bool {
    let is_deployed = |label: &str| {
        metadata.labels.get(label).is_some_and(|value| [RUNNING, PAUSED].contains(&value.as_str()))
    };
    COMPONENTS.iter().any(|(label, name)| *name == process && is_deployed(label))
}

pub async fn pause(own_node: &OwnNode) -> Result<(), RequestError> {
    relabel(own_node, RUNNING, PAUSED).await
}

pub async fn resume(own_node: &OwnNode) -> Result<(), RequestError> {
    relabel(own_node, PAUSED, RUNNING).await
}

async fn relabel(own_node: &OwnNode, from: &str, to: &str) -> Result<(), RequestError> {
    let labels =
        own_node.metadata.borrow().as_ref().map(|metadata| metadata.labels.clone()).unwrap_or_default();
    let due = COMPONENTS.iter().filter(|(label, _)| labels.get(*label).is_some_and(|value| value == from));
    match Vec::from_iter(due.map(|(label, _)| (*label, to))) {
        changes if changes.is_empty() => Ok(()),
        changes => own_node.patch_metadata(json!({"labels": Value::from_iter(changes)})).await,
    }
}
