//! The checks that concern no single node.

use api::cluster::prerequisites::{CLASSES, FIRST_MINOR, minor_of};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::DeviceClass;
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::{Client, ResourceExt};
use output::finding::{Finding, failed, note, ok, or_ok};
use output::text::{counted, some_of};

use super::nodes::Node;
use crate::access::{Refusal, gather};
use crate::workloads::{requested_resources, title};

/// Up to this many nodes with shared counters slow the scheduler too little to mention.
const MAX_NODES_WITH_COUNTERS: usize = 30;

pub fn version(version: &Info) -> Finding {
    let detail = format!("the API server is {}.{}", version.major, version.minor);
    match minor_of(version) {
        Some(FIRST_MINOR..) => ok(detail),
        _ => failed(detail, format!("upgrade to Kubernetes 1.{FIRST_MINOR} or later")),
    }
}

/// Whether this version's scheduler lacks the fix of kubernetes/kubernetes#138917.
pub fn is_slowed_by_counters(version: &Info) -> bool {
    matches!(minor_of(version), Some(35 | 36))
}

/// The warning for a scheduler that [`is_slowed_by_counters`], if enough nodes have them.
pub fn scheduler(nodes_with_counters: usize) -> Option<Finding> {
    (nodes_with_counters > MAX_NODES_WITH_COUNTERS).then(|| {
        note(format!(
            "{nodes_with_counters} nodes publish shared counters, which slows the scheduling of every pod with a ResourceClaim.\n\
             The scheduler of Kubernetes 1.35 and 1.36 converts all of their slices for each node that it tries, so its \
             time grows with the square of their number.\n\
             List fewer profiles in the Helm value mig.profiles, give most nodes a declared MIG layout, or use a \
             scheduler with the fix of kubernetes/kubernetes#138917. See docs/performance.md"
        ))
    })
}

pub fn classes(classes: &[DeviceClass]) -> Vec<Finding> {
    let missing = CLASSES.iter().filter(|name| classes.iter().all(|class| class.name_any() != **name));
    let findings = missing.map(|name| {
        failed(format!("the DeviceClass {name} does not exist"), "run `helm upgrade`, which makes it again")
    });
    or_ok(findings, format!("{} exist", CLASSES.join(" and ")))
}

/// With the gate off, the API server drops each class's resource name, and a pod that asks for one waits in silence.
pub async fn extended_resources(
    client: &Client,
    classes: &[DeviceClass],
    nodes: Result<&[Node], &Refusal>,
) -> Result<Finding, String> {
    let nodes = nodes.map_err(ToString::to_string)?;
    let by_classes =
        Vec::from_iter(classes.iter().filter_map(|class| class.spec.extended_resource_name.as_ref()));
    let is_served =
        |name: &String| by_classes.contains(&name) || nodes.iter().any(|node| node.resources.contains(name));
    let unserved = |pod: Pod| {
        Some(format!("{} ({})", title(&pod), requested_resources(&pod).find(|name| !is_served(name))?))
    };
    let waiting =
        gather(client, "status.phase=Pending", unserved).await.map_err(|refusal| refusal.to_string())?;
    let has_gate = by_classes.iter().any(|name| name.starts_with("nvidia.com/"));
    let cause =
        "the cluster's feature gate DRAExtendedResource or the Helm value extendedResources.enabled is off";
    let detail = format!(
        "nothing offers the resource of {}: {}",
        counted(waiting.len(), "pending pod"),
        some_of(&waiting, 5)
    );
    Ok(match (waiting.is_empty(), has_gate) {
        (true, true) => ok("requests for nvidia.com/gpu are served"),
        (true, false) => note(format!("gpu-dra serves no request for nvidia.com/gpu, because {cause}")),
        (false, true) => failed(
            detail,
            "ask for nvidia.com/gpu, or list the MIG profile in the Helm value extendedResources.migProfiles",
        ),
        (false, false) => {
            failed(format!("{detail}; {cause}"), "turn it on, or have the pods use ResourceClaims")
        }
    })
}
