//! The ComputeDomains, as the controller has described them.

use api::cluster::domain_names::{CHANNEL_ANNOTATION, NOT_READY_ANNOTATION};
use api::cluster::{ComputeDomain, Readiness};
use kube::ResourceExt;
use serde::Serialize;

#[derive(Clone, Serialize)]
pub struct Domain {
    pub namespace: String,
    pub name: String,
    pub status: Readiness,
    pub channel: Option<u32>,
    pub nodes: Vec<String>,
    /// Why it is not ready.
    pub detail: Option<String>,
}

impl Domain {
    pub fn of(domain: &ComputeDomain) -> Self {
        let unserved = domain
            .status
            .is_none()
            .then_some("no controller has seen it; is resources.computeDomains.enabled set?");
        Self {
            namespace: domain.namespace().unwrap_or_default(),
            name: domain.name_any(),
            status: domain.readiness(),
            channel: domain.annotation(CHANNEL_ANNOTATION).and_then(|channel| channel.parse().ok()),
            nodes: domain
                .status
                .iter()
                .flat_map(|status| &status.nodes)
                .map(|node| node.name.clone())
                .collect(),
            detail: domain.annotation(NOT_READY_ANNOTATION).or(unserved).map(String::from),
        }
    }

    pub fn row(&self) -> [String; 5] {
        [
            format!("{}/{}", self.namespace, self.name),
            self.status.name().into(),
            self.channel.map(|channel| channel.to_string()).unwrap_or_default(),
            self.nodes.len().to_string(),
            self.detail.clone().unwrap_or_default(),
        ]
    }
}
