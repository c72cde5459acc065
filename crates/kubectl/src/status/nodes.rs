//! What the Nodes say about their GPUs.

use std::collections::BTreeMap;

use api::cluster::withheld::{self, Withheld, WithheldGpu};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::gpus::{Gpu, State};
use crate::workloads::is_labelled_for_gpus;

/// Only the Nodes that say anything.
#[derive(Default)]
pub struct Nodes {
    withheld: BTreeMap<String, Vec<WithheldGpu>>,
    /// Why no pod gets onto a node.
    closed: BTreeMap<String, (State, &'static str)>,
    /// The Nodes whose labels say that they have GPUs.
    pub labelled: Vec<String>,
    pub warnings: Vec<String>,
}

impl Nodes {
    pub fn add(&mut self, node: &Node) {
        let name = node.name_any();
        self.labelled.extend(is_labelled_for_gpus(node).then(|| name.clone()));
        match withheld::read(node.annotations()) {
            Ok(gpus) => self.withheld.extend((!gpus.is_empty()).then(|| (name.clone(), gpus))),
            Err(cause) => self
                .warnings
                .push(format!("the annotation {} of {name} is damaged: {cause}", withheld::ANNOTATION)),
        }
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        if conditions.any(|condition| condition.type_ == "Ready" && condition.status != "True") {
            self.closed.insert(name, (State::Unavailable, "its Node is not ready"));
        } else if node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)) {
            self.closed.insert(name, (State::Maintenance, "its Node is cordoned"));
        }
    }

    /// Adds the GPUs that no slice has, and says why a GPU is out of service.
    pub fn complete<'a>(&'a self, gpus: &mut Vec<Gpu<'a>>) {
        let mut unpublished = BTreeMap::new();
        for (node, withheld) in &self.withheld {
            unpublished.extend(withheld.iter().map(|own| ((node.as_str(), own.name.as_str()), own)));
        }
        for gpu in gpus.iter_mut() {
            if let Some(own) = unpublished.remove(&(gpu.node, gpu.name)) {
                (gpu.state, gpu.reason) = (own.state.into(), Some(own.reason.as_str()));
            } else if let Some((state, reason)) =
                self.closed.get(gpu.node).filter(|_| gpu.state == State::Free)
            {
                (gpu.state, gpu.reason) = (*state, Some(*reason));
            }
            if self.closed.contains_key(gpu.node) {
                gpu.free.clear();
            }
        }
        gpus.extend(unpublished.into_iter().map(|((node, name), own)| Gpu {
            node,
            name,
            product: own.product.as_deref(),
            uuid: own.uuid.as_deref(),
            state: own.state.into(),
            reason: Some(&own.reason),
            ..Gpu::default()
        }));
        gpus.sort_by_key(|gpu| (gpu.node, gpu.name.len(), gpu.name));
    }
}

impl From<Withheld> for State {
    fn from(state: Withheld) -> Self {
        match state {
            Withheld::Unhealthy => Self::Unhealthy,
            Withheld::Excluded => Self::Excluded,
            Withheld::Maintenance => Self::Maintenance,
            Withheld::Unavailable => Self::Unavailable,
        }
    }
}
