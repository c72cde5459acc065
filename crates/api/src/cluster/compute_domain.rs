//! The ComputeDomain resource, with the Go driver's fields.

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ComputeDomain {
    pub metadata: ObjectMeta,
    spec: Spec,
    pub status: Option<DomainStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    num_nodes: i64,
    channel: Channel,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Channel {
    resource_claim_template: Template,
    allocation_mode: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Template {
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DomainStatus {
    pub status: Readiness,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub name: String,
    pub ip_address: String,
    #[serde(rename = "cliqueID")]
    pub clique: String,
    /// The node's slot in its clique, or -1.
    pub index: i64,
    pub status: Readiness,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readiness {
    Ready,
    #[default]
    #[serde(other)]
    NotReady,
}

impl Readiness {
    pub fn of(is_ready: bool) -> Self {
        if is_ready { Self::Ready } else { Self::NotReady }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Ready { "Ready" } else { "NotReady" }
    }
}

impl ComputeDomain {
    /// `None` if the domain has no spec, which the schema allows.
    pub fn template_name(&self) -> Option<&str> {
        Some(self.spec.channel.resource_claim_template.name.as_str()).filter(|name| !name.is_empty())
    }

    pub fn wants_all_channels(&self) -> bool {
        self.spec.channel.allocation_mode == "All"
    }

    /// How many nodes the domain needs to be ready.
    pub fn min_nodes(&self) -> usize {
        self.spec.num_nodes.try_into().unwrap_or(0)
    }

    pub fn readiness(&self) -> Readiness {
        self.status.as_ref().map(|status| status.status).unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

impl k8s_openapi::Resource for ComputeDomain {
    const API_VERSION: &str = crate::API_VERSION;
    const GROUP: &str = "resource.nvidia.com";
    const KIND: &str = "ComputeDomain";
    const VERSION: &str = "v1beta1";
    const URL_PATH_SEGMENT: &str = "computedomains";
    type Scope = NamespaceResourceScope;
}

impl k8s_openapi::Metadata for ComputeDomain {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
