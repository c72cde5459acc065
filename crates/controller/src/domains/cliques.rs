//! Gives each node a slot in its clique. A daemon's identity is its slot, so a slot never moves.

use std::collections::{BTreeMap, BTreeSet};

use model::domains::{Clique, Peer, Slot};

use super::view::View;

/// The cliques that have a node, by ID. `size` is the number of slots that the operator wants.
pub fn plan(view: &View, stored: Vec<Clique>, size: u32) -> BTreeMap<String, Clique> {
    let clique_of = |node: &str| view.nodes.get(node)?.report.as_ref()?.clique.as_ref();
    let mut cliques = BTreeMap::from_iter(stored.into_iter().map(|clique| (clique.id.clone(), clique)));
    let mut busy = view.used_pools.clone();
    busy.extend(view.users.values().flatten().filter_map(|node| clique_of(node)).cloned());
    for clique in cliques.values_mut() {
        let stays =
            |node: &str| view.nodes.contains_key(node) && clique_of(node).is_none_or(|id| *id == clique.id);
        clique.slots.retain(|_, slot| stays(&slot.node));
        // Daemons with different sizes refuse each other, so all must be free to restart.
        if !busy.contains(&clique.id) && clique.slots.keys().all(|index| *index < size) {
            clique.size = size;
        }
    }

    let mut newcomers = Vec::from_iter(view.nodes.iter().filter_map(|(name, node)| {
        let report = node.report.as_ref()?;
        let id = report.clique.as_ref()?;
        cliques.get(id).is_none_or(|clique| clique.slot_of(name).is_none()).then_some((name, id, report.slot))
    }));
    // A daemon that runs already keeps its slot, as after the loss of the ConfigMap or of the Node object.
    newcomers.sort_by_key(|(.., running_in)| running_in.unwrap_or(u32::MAX));
    for (name, id, running_in) in newcomers {
        let clique = cliques.entry(id.clone()).or_insert_with(|| Clique {
            id: id.clone(),
            size,
            slots: BTreeMap::new(),
        });
        let taken = BTreeSet::from_iter(clique.slots.keys().copied());
        let free = running_in
            .into_iter()
            .chain(0..clique.size)
            .find(|index| *index < clique.size && !taken.contains(index));
        clique.slots.extend(free.map(|index| (index, Slot { node: name.clone(), peer: Peer::default() })));
    }

    for slot in cliques.values_mut().flat_map(|clique| clique.slots.values_mut()) {
        let node = &view.nodes[&slot.node];
        let started = node.report.as_ref().and_then(|report| report.started).or(slot.peer.started);
        slot.peer = Peer { address: node.daemon.as_ref().and_then(|pod| pod.address), started };
    }
    cliques.retain(|_, clique| !clique.slots.is_empty());
    cliques
}

#[cfg(test)]
mod tests {
    use model::domains::NodeReport;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::domains::view::NodeView;

    fn view(nodes: impl IntoIterator<Item = (String, Option<String>, Option<u32>)>) -> View {
        let node = |(name, clique, slot)| {
            (
                name,
                NodeView {
                    report: Some(NodeReport { clique, slot, ..Default::default() }),
                    ..Default::default()
                },
            )
        };
        View { nodes: nodes.into_iter().map(node).collect(), ..Default::default() }
    }

    fn in_a(nodes: &[(&str, Option<u32>)]) -> View {
        view(nodes.iter().map(|(name, slot)| (name.to_string(), Some("a".into()), *slot)))
    }

    #[test]
    fn running_daemons_get_their_slots_back_and_a_full_clique_takes_no_more() {
        let clique = &plan(&in_a(&[("new", None), ("old", Some(0)), ("odd", Some(9))]), Vec::new(), 2)["a"];
        assert_eq!(["odd", "old"].map(|node| clique.slot_of(node).is_some()), [true, true]);
        assert_eq!((clique.slot_of("old"), clique.slot_of("new")), (Some(0), None));
    }

    #[test]
    fn the_size_changes_only_while_the_clique_has_no_job() {
        let mut view = in_a(&[("x", None), ("y", None)]);
        let stored = Vec::from_iter(plan(&view, Vec::new(), 2).into_values());
        assert_eq!([1, 4].map(|size| plan(&view, stored.clone(), size)["a"].size), [2, 4]);
        view.users.insert(Default::default(), ["y".into()].into());
        assert_eq!(plan(&view, stored, 4)["a"].size, 2);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn as_nodes_come_and_go_no_slot_moves_and_none_is_left_behind(
            rounds in prop::collection::vec(
                prop::collection::btree_map("[u-z]", (prop::option::of("[ab]"), prop::option::of(0..8u32)), 0..6), 1..8),
        ) {
            let mut stored = BTreeMap::<String, Clique>::new();
            for nodes in rounds {
                let now = plan(&view(nodes.clone().into_iter().map(|(name, own)| (name, own.0, own.1))), stored.values().cloned().collect(), 6);
                for (name, (clique, _)) in &nodes {
                    let places = |all: &BTreeMap<String, Clique>| {
                        Vec::from_iter(all.values().filter_map(|own| Some((own.id.clone(), own.slot_of(name)?))))
                    };
                    match (&places(&stored)[..], clique) {
                        ([before], _) if clique.as_ref().is_none_or(|id| *id == before.0) => prop_assert_eq!(places(&now), [before.clone()]),
                        _ => prop_assert_eq!(Vec::from_iter(places(&now).into_iter().map(|place| place.0)), Vec::from_iter(clique.clone())),
                    }
                }
                prop_assert!(now.values().flat_map(|own| own.slots.values()).all(|slot| nodes.contains_key(&slot.node)));
                stored = now;
            }
        }
    }
}
