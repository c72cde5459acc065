//! The checks that concern no single node.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::{Client, ResourceExt};
use output::finding::{Finding, failed, note, ok, or_ok};
use output::text::{counted, some_of};

use super::nodes::Node;
use crate::access::{Refusal, ask, gather};
use crate::workloads::{requested_resources, title};

const CLASSES: [&str; 2] = ["gpu.nvidia.com", "mig.nvidia.com"];

pub async fn version(client: &Client) -> Result<Finding, Refusal> {
    let version = ask("read the cluster's version", client.apiserver_version()).await?;
    let detail = format!("the API server is {}.{}", version.major, version.minor);
    Ok(match version.minor.trim_end_matches('+').parse::<u32>() {
        Ok(34..) => ok(detail),
        _ => failed(detail, "upgrade to Kubernetes 1.34 or later"),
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
