//! A domain's status.

use std::collections::BTreeMap;

use model::domains::{Clique, NodeStatus, Readiness};

use super::view::{NodeView, View};

/// The most reasons that a domain's annotation and Event give.
const MAX_REASONS: usize = 3;

/// The entries of a domain's nodes, and a reason for each that is not ready. `cliques` is `None` if the administrator
/// runs the daemons.
pub fn of_nodes<'a>(
    names: impl Iterator<Item = &'a String>,
    view: &View,
    cliques: Option<&BTreeMap<String, Clique>>,
) -> (Vec<NodeStatus>, Vec<String>) {
    let mut reasons = Vec::new();
    let entry = |name: &String| {
        let node = view.nodes.get(name);
        let clique = node.and_then(|node| node.report.as_ref()?.clique.clone()).unwrap_or_default();
        let members = cliques.and_then(|cliques| cliques.get(&clique));
        let slot = members.and_then(|members| members.slot_of(name));
        let address = members.zip(slot).and_then(|(members, slot)| members.slots[&slot].peer.address);
        let problem =
            node.map_or(Some("it has been deleted".into()), |node| problem(node, cliques.is_some()));
        let status = Readiness::of(problem.is_none());
        reasons.extend(problem.map(|problem| format!("node {name}: {problem}")));
        let ip_address = address.map(|address| address.to_string()).unwrap_or_default();
        NodeStatus { name: name.clone(), ip_address, clique, index: slot.map_or(-1, i64::from), status }
    };
    (names.map(entry).collect(), reasons)
}

fn problem(node: &NodeView, has_own_daemons: bool) -> Option<String> {
    if !node.is_reporting {
        let cause = if node.lost_since.is_some() {
            "it is unreachable or not Ready"
        } else {
            "its plugin is not running"
        };
        return Some(cause.into());
    }
    let Some(report) = &node.report else { return Some("its plugin has not reported yet".into()) };
    let lacks_pod =
        has_own_daemons && report.clique.is_some() && !node.daemon.as_ref().is_some_and(|pod| pod.is_ready);
    report.problem.clone().or(lacks_pod.then(|| "its imex pod is not running".into()))
}

/// `None` if there is no reason.
pub fn summary(reasons: &[String]) -> Option<String> {
    let more = reasons
        .len()
        .checked_sub(MAX_REASONS)
        .filter(|more| *more > 0)
        .map(|more| format!("and {more} more"));
    let shown = Vec::from_iter(reasons.iter().take(MAX_REASONS).cloned().chain(more));
    (!shown.is_empty()).then(|| shown.join("; "))
}
