//! Puts a plan's conditions and eviction request on the Node, and keeps the reboot sentinel. A healthy node gets no write.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use kubelet_plugin::{NodeMetadata, OwnNode};
use model::eviction;
use serde_json::json;

use super::dcgm;
use super::plan::Plan;

const REBOOT_REQUIRED: &str = "GpuRebootRequired";
const REPLACEMENT_REQUIRED: &str = "GpuReplacementRequired";

/// Returns what could not be written. One failure keeps nothing else from being written.
pub async fn write(
    own_node: &OwnNode,
    metadata: &NodeMetadata,
    sentinel: Option<&Path>,
    plan: &Plan,
    resumes_dcgm: bool,
) -> Vec<String> {
    let mut failures = Vec::new();
    if let Some(path) = sentinel {
        let outcome = if plan.reboots.is_empty() {
            fs::remove_file(path)
        } else {
            fs::write(path, plan.reboots.join("\n") + "\n")
        };
        let failure =
            outcome.err().filter(|cause| cause.kind() != ErrorKind::NotFound || !plan.reboots.is_empty());
        failures.extend(failure.map(|cause| format!("cannot update {}: {cause}", path.display())));
    }
    for (kind, causes) in [(REBOOT_REQUIRED, &plan.reboots), (REPLACEMENT_REQUIRED, &plan.replacements)] {
        let message = Some(causes.join("; ")).filter(|message| !message.is_empty());
        if metadata.true_conditions.get(kind) != message.as_ref() {
            let reason = if message.is_some() { "GpuFault" } else { "NotRequired" };
            let outcome = own_node.set_condition(kind, reason, message.as_deref()).await;
            failures.extend(
                outcome.err().map(|cause| format!("cannot set the Node's condition {kind}: {cause}")),
            );
        }
    }
    let request = plan.eviction.as_ref().map(|request| json!(request).to_string());
    if metadata.annotations.get(eviction::ANNOTATION) != request.as_ref() {
        let outcome = own_node.patch_metadata(json!({"annotations": {eviction::ANNOTATION: request}})).await;
        failures.extend(
            outcome.err().map(|cause| format!("cannot set the annotation {}: {cause}", eviction::ANNOTATION)),
        );
    }
    if resumes_dcgm {
        failures
            .extend(dcgm::resume(own_node).await.err().map(|cause| format!("cannot resume DCGM: {cause}")));
    }
    failures
}

/// Takes back all that a repair has put on the Node, for an uninstall.
pub async fn clear_node(own_node: &OwnNode, sentinel: Option<&Path>) -> Vec<String> {
    let metadata =
        own_node.metadata.clone().wait_for(Option::is_some).await.ok().and_then(|metadata| metadata.clone());
    write(own_node, &metadata.unwrap_or_default(), sentinel, &Plan::default(), true).await
}
