//! A domain's status, and how often it is written.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use model::domains::{Clique, NodeStatus, Readiness};

use super::view::{NodeView, View};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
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
    if !node.is_heard {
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

/// Spaces a domain's writes ever wider while its nodes keep changing, so that a large job causes few.
#[derive(Clone, Copy)]
pub struct Pace {
    written: Instant,
    pause: Duration,
}

impl Pace {
    /// The pace after a write at `now`, or `None` if that write must wait. A change between Ready and NotReady is urgent.
    pub fn after_a_write(last: Option<Self>, now: Instant, is_urgent: bool) -> Option<Self> {
        let pause = match last.map(|last| (now - last.written, last.pause)) {
            Some((since, pause)) if since < if is_urgent { FIRST_PAUSE } else { pause } => return None,
            Some((since, pause)) if since < 2 * LONGEST_PAUSE => LONGEST_PAUSE.min(2 * pause),
            _ => FIRST_PAUSE,
        };
        Some(Self { written: now, pause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_minutes_of_changes_take_few_writes_but_a_failure_does_not_wait() {
        let (start, mut pace, mut writes) = (Instant::now(), None, 0);
        let at = |seconds| start + Duration::from_secs(seconds);
        for second in 0..300 {
            if let Some(next) = Pace::after_a_write(pace, at(second), false) {
                (pace, writes) = (Some(next), writes + 1);
            }
        }
        assert_eq!(writes, 14);
        assert!(Pace::after_a_write(pace, at(300), false).is_none());
        assert!(Pace::after_a_write(pace, at(300), true).is_some());
        assert_eq!(Pace::after_a_write(pace, at(400), false).unwrap().pause, FIRST_PAUSE);
    }
}
