//! This node's pods, reduced to what enforcement needs.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, ResourceExt};
use process::cluster::{Mirror, mirror_by};

const RELEASE_LABELS: [&str; 2] = ["app.kubernetes.io/name", "app.kubernetes.io/instance"];
/// The annotation on a mirror pod that holds the UID which the kubelet uses for the static pod.
const STATIC_UID: &str = "kubernetes.io/config.mirror";

/// Pods by the UID that appears in their cgroups' names.
pub type Pods = BTreeMap<String, Pod>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub is_pending: bool,
    /// The containers that are running and use a claim.
    pub containers: Vec<Container>,
    release: [Option<String>; 2],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    /// The container runtime's ID, without its `<runtime>://` prefix.
    pub id: String,
    pub uses: Vec<Use>,
}

/// One of a container's claims.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Use {
    /// The ResourceClaim's name.
    pub claim: String,
    /// `None` if the container uses all of the claim's requests.
    pub request: Option<String>,
}

impl Use {
    /// Whether the container gets a device that was allocated for `request`, which may be `request/subrequest`. An
    /// empty `request` always matches, because a salvaged record has lost its request names.
    pub fn covers(&self, request: &str) -> bool {
        request.is_empty() || self.request.as_deref().is_none_or(|own| request.split('/').next() == Some(own))
    }
}

impl Pod {
    /// Whether both pods belong to the same Helm release.
    pub fn is_of_same_release(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.release == other.release && !self.release.contains(&None)
    }

    fn of(pod: &core::Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        let statuses = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let running = |container: &core::Container| {
            let own = statuses.clone().find(|own| own.name == container.name)?;
            own.state.as_ref()?.running.as_ref()?;
            let id = own.container_id.as_ref()?.split_once("://")?.1.into();
            Some(Container { id, uses: uses(container, spec, status) }).filter(|found| !found.uses.is_empty())
        };
        Some(Self {
            namespace: pod.namespace()?,
            name: pod.name_any(),
            is_pending: status.phase.as_deref() == Some("Pending"),
            containers: spec
                .init_containers
                .iter()
                .flatten()
                .chain(&spec.containers)
                .filter_map(running)
                .collect(),
            release: RELEASE_LABELS.map(|label| pod.labels().get(label).cloned()),
        })
    }
}

/// Lists the claims and requests that a container uses, as the kubelet does when it picks the container's devices.
fn uses(container: &core::Container, spec: &core::PodSpec, status: &core::PodStatus) -> Vec<Use> {
    let claim_named = |name: &str| {
        let direct = spec.resource_claims.iter().flatten().find(|claim| claim.name == name)?;
        let from_template = status.resource_claim_statuses.iter().flatten().find(|claim| claim.name == name);
        direct.resource_claim_name.clone().or_else(|| from_template?.resource_claim_name.clone())
    };
    let listed =
        container.resources.iter().flat_map(|resources| &resources.claims).flatten().filter_map(|entry| {
            let request = entry.request.clone().filter(|request| !request.is_empty());
            Some(Use { claim: claim_named(&entry.name)?, request })
        });
    let extended = status.extended_resource_claim_status.iter().flat_map(|made| {
        let own = made.request_mappings.iter().filter(|mapping| mapping.container_name == container.name);
        own.map(|own| Use {
            claim: made.resource_claim_name.clone(),
            request: Some(own.request_name.clone()),
        })
    });
    listed.chain(extended).collect()
}

pub fn watch(client: &Client, node_name: &str) -> Mirror<Pod> {
    mirror_by(Api::all(client.clone()), &format!("spec.nodeName={node_name}"), uid, |pod| Pod::of(&pod))
}

/// Returns the UID that the kubelet uses. Any pod could set the mirror annotation to impersonate another pod, so the
/// annotation counts only if it has no dashes, which is true only of a static pod's UID.
fn uid(pod: &core::Pod) -> String {
    let of_static_pod = pod.annotations().get(STATIC_UID).filter(|uid| !uid.contains('-'));
    of_static_pod.cloned().or(pod.uid()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_running_container_uses_the_requests_that_it_lists_or_the_scheduler_mapped_to_it() {
        let running =
            |name| json!({"name": name, "containerID": format!("cri-o://{name}"), "state": {"running": {}}});
        let listing = |name, claims| json!({"name": name, "resources": {"claims": claims}});
        let pod = json!({
            "metadata": {"namespace": "n", "name": "p"},
            "spec": {
                "resourceClaims": [{"name": "a", "resourceClaimName": "shared"}, {"name": "b", "resourceClaimTemplateName": "t"}],
                "initContainers": [listing("done", json!([{"name": "a"}])), listing("sidecar", json!([{"name": "a"}]))],
                "containers": [listing("main", json!([{"name": "b", "request": "x"}])), {"name": "old"}, {"name": "none"}],
            },
            "status": {
                "resourceClaimStatuses": [{"name": "b", "resourceClaimName": "p-b"}],
                "extendedResourceClaimStatus": {"resourceClaimName": "made", "requestMappings":
                    [{"containerName": "old", "requestName": "r", "resourceName": "nvidia.com/gpu"}]},
                "initContainerStatuses": [{"name": "done", "containerID": "cri-o://done", "state": {}}, running("sidecar")],
                "containerStatuses": [running("main"), running("old"), running("none")],
            },
        });
        let found = Pod::of(&serde_json::from_value(pod).unwrap()).unwrap().containers;
        let container = |id: &str, claim: &str, request: Option<&str>| Container {
            id: id.into(),
            uses: vec![Use { claim: claim.into(), request: request.map(String::from) }],
        };
        let expected = [
            container("sidecar", "shared", None),
            container("main", "p-b", Some("x")),
            container("old", "made", Some("r")),
        ];
        assert_eq!(found, expected);
        assert_eq!(
            ["x", "x/small", "xy", "y/x"].map(|request| found[1].uses[0].covers(request)),
            [true, true, false, false]
        );
    }
}
