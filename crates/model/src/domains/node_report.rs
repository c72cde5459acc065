//! What a node tells the controller, in an annotation of its Node. A job's start or end does not change it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

const MAX_CLIQUE_BYTES: usize = 63;
const MAX_PROBLEM_BYTES: usize = 400;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeReport {
    /// The clique that the node was last seen in. `None` without a multi-node fabric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clique: Option<String>,
    /// The slot that the node's daemon runs with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<u32>,
    /// When the daemon last became ready, in milliseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<i64>,
    /// Why no pod of a domain can start on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The channels of claims that have ended while their containers still run.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lingering: BTreeSet<u32>,
    /// Whether the node still has claims that the Go driver prepared.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_go_claims: bool,
}

impl NodeReport {
    pub const ANNOTATION: &str = "gpu.nvidia.com/imex";

    /// `None` if the annotation is missing or malformed.
    pub fn of(annotations: &BTreeMap<String, String>) -> Option<Self> {
        let mut report: Self = serde_json::from_str(annotations.get(Self::ANNOTATION)?).ok()?;
        report.shorten();
        report.clique.as_ref().is_none_or(|clique| clique.len() <= MAX_CLIQUE_BYTES).then_some(report)
    }

    pub fn shorten(&mut self) {
        self.problem.iter_mut().for_each(|text| text.truncate(text.floor_char_boundary(MAX_PROBLEM_BYTES)));
    }
}
