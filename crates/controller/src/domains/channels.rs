//! Chooses a domain's channel, and decides when a deleted domain's channel is free again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use model::domains::{Assignment, Owner};

use super::view::{NodeView, View};

/// The channel for a new domain: one that was never used, or else the one that has been free the longest.
///
/// `hint` is the channel in the domain's annotation. It restores an assignment whose ConfigMap was deleted. Users can
/// write it, so it only picks among the channels that were never used.
pub fn choose(
    band: &Range<u32>,
    stored: &BTreeMap<u32, Option<Assignment>>,
    of_pools: &BTreeSet<u32>,
    hint: Option<u32>,
) -> Option<u32> {
    let is_usable = |channel: &u32| band.contains(channel) && !of_pools.contains(channel);
    let unused = hint
        .into_iter()
        .chain(band.clone())
        .find(|channel| is_usable(channel) && !stored.contains_key(channel));
    let free = stored.values().flatten().filter(|own| own.owner.is_none() && is_usable(&own.channel));
    unused.or(free.min_by_key(|own| own.since).map(|own| own.channel))
}

/// Whether pods of the domain may run under the Go driver. A node without a report has never run this driver's plugin.
pub fn has_go_pods(view: &View, namespace: &str, uid: &str) -> bool {
    let is_go_driver = |node: &NodeView| node.report.as_ref().is_none_or(|report| report.has_go_claims);
    view.nodes_of(namespace, uid).filter_map(|name| view.nodes.get(name)).any(is_go_driver)
}

/// The assignment as it should be now. `quarantine` is in seconds.
pub fn advance(assignment: &Assignment, view: &View, quarantine: i64) -> Assignment {
    let Some(owner) = &assignment.owner else { return assignment.clone() };
    let is_deleted =
        view.domains.get(&owner.uid).is_none_or(|domain| domain.metadata.deletion_timestamp.is_some());
    let is_unclaimed = is_deleted && view.nodes_of(&owner.namespace, &owner.uid).next().is_none();
    let unclaimed_since = is_unclaimed.then(|| owner.unclaimed_since.unwrap_or(view.now));
    if unclaimed_since.is_some_and(|since| view.now - since >= quarantine)
        && possible_holder(assignment, view, quarantine).is_none()
    {
        return Assignment { channel: assignment.channel, owner: None, since: view.now };
    }
    // Only the takeover sets the flag, so a Node that loses its annotation blocks no domain.
    let has_go_pods = owner.has_go_pods && has_go_pods(view, &owner.namespace, &owner.uid);
    let owner = Some(Owner { is_deleted, unclaimed_since, has_go_pods, ..owner.clone() });
    Assignment { owner, ..assignment.clone() }
}

/// A node on which a container may still have the channel, although no claim does. A force-deleted pod outlives its
/// claim, and on a node that is cut off from the API server it does so unseen.
pub fn possible_holder<'a>(assignment: &Assignment, view: &'a View, quarantine: i64) -> Option<&'a str> {
    let may_hold = |node: &NodeView| {
        let Some(report) = node.report.as_ref().filter(|report| report.clique.is_some()) else {
            return false;
        };
        // A node that was silent before the domain existed has never had its channel.
        let is_unsettled =
            node.since >= assignment.since && (!node.is_reporting || view.now - node.since < quarantine);
        is_unsettled || report.lingering.contains(&assignment.channel)
    };
    view.nodes.iter().find(|(_, node)| may_hold(node)).map(|(name, _)| name.as_str())
}

#[cfg(test)]
mod tests {
    use model::domains::NodeReport;

    use super::*;

    fn assignment(channel: u32, owner: Option<&str>, since: i64) -> Assignment {
        let owner = owner.map(|uid| Owner { uid: uid.into(), namespace: "n".into(), ..Default::default() });
        Assignment { channel, owner, since }
    }

    #[test]
    fn an_unused_channel_comes_first_and_then_the_longest_free() {
        let mut stored = BTreeMap::from_iter(
            [
                assignment(10, Some("a"), 0),
                assignment(11, None, 9),
                assignment(12, None, 3),
                assignment(7, None, 0),
            ]
            .map(|own| (own.channel, Some(own))),
        );
        let choice = |stored: &_, pools: &[u32], hint| {
            choose(&(10..15), stored, &pools.iter().copied().collect(), hint)
        };
        let hinted = [None, Some(14), Some(10), Some(11), Some(2)].map(|hint| choice(&stored, &[], hint));
        assert_eq!(hinted, [13, 14, 13, 13, 13].map(Some));
        stored.insert(13, None);
        let by_pools = [&[][..], &[14], &[14, 12], &[14, 12, 11]].map(|pools| choice(&stored, pools, None));
        assert_eq!(by_pools, [Some(14), Some(12), Some(11), None]);
    }

    #[test]
    fn a_channel_is_free_only_when_no_claim_and_no_node_can_hold_it() {
        let is_freed = |change: fn(&mut View)| {
            let report = Some(NodeReport { clique: Some("c".into()), ..Default::default() });
            let node = NodeView { report, is_reporting: true, since: 50, ..Default::default() };
            let mut view = View { now: 200, nodes: [("x".into(), node)].into(), ..Default::default() };
            change(&mut view);
            let resting = advance(&assignment(10, Some("a"), 100), &view, 60);
            assert!(advance(&resting, &View { now: 259, ..Default::default() }, 60).owner.is_some());
            view.now = 260;
            advance(&resting, &view, 60).owner.is_none()
        };
        fn node(view: &mut View) -> &mut NodeView {
            view.nodes.get_mut("x").unwrap()
        }
        fn set(view: &mut View, is_reporting: bool, since: i64) {
            (node(view).is_reporting, node(view).since) = (is_reporting, since);
        }
        assert!(is_freed(|_| {}));
        assert!(is_freed(|view| set(view, false, 99)), "it was lost before the domain existed");
        assert!(is_freed(|view| set(view, true, 200)), "it has been back for long enough");
        assert!(is_freed(|view| drop(view.users.insert(("other".into(), "a".into()), ["x".into()].into()))));

        assert!(!is_freed(|view| drop(view.domains.insert("a".into(), Default::default()))));
        assert!(!is_freed(|view| drop(view.users.insert(("n".into(), "a".into()), ["x".into()].into()))));
        assert!(!is_freed(|view| set(view, false, 100)));
        assert!(!is_freed(|view| set(view, true, 201)));
        assert!(!is_freed(|view| node(view).report.as_mut().unwrap().lingering = [10].into()));
    }
}
