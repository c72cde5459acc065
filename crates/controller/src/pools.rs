//! Decides which cliques have a pool, and which range of IMEX channels each gets. Nothing here touches the cluster.
//!
//! Cliques of one domain share its IMEX daemons, so their ranges must differ. No range ever moves.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use kubelet_plugin::is_dns_label;
use model::imex::{self, CHANNELS_LABEL, CLIQUE_LABEL, DOMAIN_LABEL, NOT_READY_LABEL};

/// The number of channels for one clique, which is as many devices as one slice can hold.
pub const RANGE_SIZE: u32 = 128;
const DEFAULT_CHANNELS: u32 = 2048;

/// The labels of a node that is in a clique.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    clique: Option<String>,
    declared: Option<String>,
    channels: Option<u32>,
}

impl Member {
    pub fn of(labels: &BTreeMap<String, String>) -> Option<Self> {
        let member = Self {
            clique: labels.get(CLIQUE_LABEL).filter(|clique| !clique.is_empty()).cloned(),
            declared: imex::declared_pool(labels).map(String::from),
            channels: labels.get(CHANNELS_LABEL).and_then(|count| count.parse().ok()),
        };
        member.pool().is_some().then_some(member)
    }

    fn pool(&self) -> Option<&str> {
        self.declared.as_deref().or(self.clique.as_deref())
    }
}

/// A label, an operator and its values, as in a node selector.
pub type Requirement = (&'static str, &'static str, Vec<String>);

/// A clique's pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    /// The pool's channels start at `range * RANGE_SIZE`.
    pub range: u32,
    /// `None` if the pool has no node left. Its slice then stays as it is.
    pub spec: Option<PoolSpec>,
}

/// What a pool publishes: its channels, and the requirements of its node selector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolSpec {
    pub channels: Range<u32>,
    pub nodes: Vec<Requirement>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub pools: BTreeMap<String, Pool>,
    pub problems: Vec<String>,
}

pub fn domain_of(pool: &str) -> &str {
    pool.split('.').next().unwrap_or(pool)
}

/// `held` lists the pools that must keep their ranges. If two entries conflict, the earlier one wins. No new
/// pool gets any of the `reserved` ranges.
pub fn plan<'a>(
    members: impl Iterator<Item = &'a Member>,
    held: &[(String, u32)],
    reserved: &BTreeSet<u32>,
) -> Plan {
    let mut cliques = BTreeMap::<&str, Vec<&Member>>::new();
    // For each clique, the other pools that some of its nodes are declared to be in.
    let mut moved_out = BTreeMap::<&str, BTreeSet<String>>::new();
    for member in members {
        cliques.entry(member.pool().unwrap_or_default()).or_default().push(member);
        if let Some((clique, pool)) =
            member.clique.as_ref().zip(member.declared.as_ref()).filter(|(a, b)| a != b)
        {
            moved_out.entry(clique).or_default().insert(pool.clone());
        }
    }

    let domains = |name| domains_of(name, cliques.get(name).map_or(&[], Vec::as_slice));
    let (mut plan, mut taken) = (Plan::default(), BTreeSet::new());
    for (name, range) in held {
        match plan.pools.get(name) {
            Some(pool) if pool.range == *range => {}
            None if !taken.contains(&(domain_of(name), *range)) => {
                taken.extend(domains(name).map(|domain| (domain, *range)));
                plan.pools.insert(name.clone(), Pool { range: *range, spec: None });
            }
            _ => plan.problems.push(format!(
                "clique {name} has channels from {} on, which are not its range; recreate its claims",
                range.saturating_mul(RANGE_SIZE)
            )),
        }
    }
    // Relabelling a rack moves its nodes to a new pool while jobs still use the old pool's channels. So no new
    // pool, in any domain, gets the range of a pool without nodes.
    let ranges_without_nodes: BTreeSet<_> = plan
        .pools
        .iter()
        .filter(|(name, _)| !cliques.contains_key(name.as_str()))
        .map(|(_, pool)| pool.range)
        .collect();

    for (&name, nodes) in &cliques {
        if !is_pool_name(name) {
            plan.problems
                .push(format!("{name:?} can't name a pool: a clique's label must be a lower-case DNS name"));
            continue;
        }
        let is_free = |range: &u32| {
            !reserved.contains(range)
                && !ranges_without_nodes.contains(range)
                && domains(name).all(|domain| !taken.contains(&(domain, *range)))
        };
        let range = plan.pools.get(name).map_or_else(|| (0..).find(is_free).unwrap_or(0), |pool| pool.range);
        let Some(channels) = channels_of(range, nodes) else {
            plan.problems.push(format!(
                "clique {name} gets no IMEX channels: its range starts at {}, and no node has that many. \
                 Raise the driver's NVreg_ImexChannelCount",
                range.saturating_mul(RANGE_SIZE)
            ));
            continue;
        };
        taken.extend(domains(name).map(|domain| (domain, range)));
        let nodes = selector(name, nodes, moved_out.remove(name));
        plan.pools.insert(name.into(), Pool { range, spec: Some(PoolSpec { channels, nodes }) });
    }
    plan
}

/// The domains in which a pool's range must be unique: its own, and those that its nodes' fabrics report.
fn domains_of<'a>(name: &'a str, nodes: &[&'a Member]) -> impl Iterator<Item = &'a str> {
    nodes.iter().filter_map(|node| node.clique.as_deref()).chain([name]).map(domain_of)
}

/// The channels of the range that the nodes have. A node with none of them is ignored, so that it does not empty
/// the pool for the others. That node fails the prepare instead.
fn channels_of(range: u32, nodes: &[&Member]) -> Option<Range<u32>> {
    let start = range.saturating_mul(RANGE_SIZE);
    let counts = nodes.iter().map(|node| node.channels.unwrap_or(DEFAULT_CHANNELS));
    let count = counts.filter(|count| *count > start.max(1)).min()?;
    Some(start.max(1)..count.min(start.saturating_add(RANGE_SIZE)))
}

/// A slice's node selector may have only one term, so it must choose between the clique label and the domain label.
fn selector(name: &str, nodes: &[&Member], moved_to: Option<BTreeSet<String>>) -> Vec<Requirement> {
    if nodes.iter().all(|node| node.declared.is_some()) {
        return vec![(DOMAIN_LABEL, "In", vec![name.into()]), (NOT_READY_LABEL, "DoesNotExist", Vec::new())];
    }
    let not_theirs = moved_to.map(|others| (DOMAIN_LABEL, "NotIn", others.into_iter().collect()));
    [(CLIQUE_LABEL, "In", vec![name.into()])].into_iter().chain(not_theirs).collect()
}

/// A pool's name is stricter than a label's value, which may also have capitals and underscores.
fn is_pool_name(name: &str) -> bool {
    name.split('.').all(is_dns_label)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn node(clique: &str, declared: &str, channels: &str) -> Member {
        let labels = [(CLIQUE_LABEL, clique), (DOMAIN_LABEL, declared), (CHANNELS_LABEL, channels)];
        Member::of(&labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into()).unwrap()
    }

    fn plan<'a>(members: impl Iterator<Item = &'a Member>, held: &[(String, u32)]) -> Plan {
        super::plan(members, held, &BTreeSet::new())
    }

    #[test]
    fn a_new_pool_skips_the_channels_of_compute_domains_and_an_old_one_keeps_them() {
        let nodes = ["a.1", "a.2", "a.3"].map(|clique| node(clique, "", ""));
        let pools = super::plan(nodes.iter(), &[("a.3".into(), 2)], &[1, 2, 3].into()).pools;
        assert_eq!(["a.1", "a.2", "a.3"].map(|pool| pools[pool].range), [0, 4, 2]);
    }

    fn spec<'a>(plan: &'a Plan, pool: &str) -> &'a PoolSpec {
        plan.pools[pool].spec.as_ref().unwrap()
    }

    #[test]
    fn ranges_skip_channel_0_and_what_is_held_and_end_where_a_nodes_channels_do() {
        let nodes = [
            node("a.1", "", ""),
            node("a.2", "", "300"),
            node("a.2", "", "0"),
            node("a.3", "", "300"),
            node("b.1", "", ""),
            node("", "B_1", ""),
        ];
        let plan = plan(nodes.iter(), &[("a.9".into(), 1)]);
        assert_eq!(
            ["a.1", "a.2", "b.1"].map(|pool| spec(&plan, pool).channels.clone()),
            [1..128, 256..300, 1..128]
        );
        assert_eq!((&plan.pools["a.9"], plan.pools.len()), (&Pool { range: 1, spec: None }, 4));
        assert!(
            plan.problems[0].contains("B_1") && plan.problems[1].contains("a.3 gets no IMEX channels"),
            "{plan:?}"
        );
    }

    #[test]
    fn a_declared_domain_overrides_the_clique() {
        let plan = plan([node("a.1", "", ""), node("a.1", "a.1", ""), node("a.1", "rack.7", "")].iter(), &[]);
        let requirement = |label, operator, value: &str| (label, operator, vec![value.to_owned()]);
        assert_eq!(
            spec(&plan, "a.1").nodes,
            [requirement(CLIQUE_LABEL, "In", "a.1"), requirement(DOMAIN_LABEL, "NotIn", "rack.7")]
        );
        assert_eq!(
            spec(&plan, "rack.7").nodes,
            [requirement(DOMAIN_LABEL, "In", "rack.7"), (NOT_READY_LABEL, "DoesNotExist", vec![])]
        );
    }

    #[test]
    fn a_relabelled_rack_gets_other_channels_than_its_running_jobs_have() {
        let (plain, declared) = (node("a.1", "", ""), node("a.1", "rack.7", ""));
        for (held, nodes, new) in [
            ("a.1", [&declared, &declared], "rack.7"),
            ("a.1", [&plain, &declared], "rack.7"),
            ("rack.7", [&plain, &declared], "a.1"),
            ("rack.7", [&plain, &plain], "a.1"),
        ] {
            let pools = plan(nodes.into_iter(), &[(held.into(), 0)]).pools;
            assert_eq!((pools[held].range, pools[new].range), (0, 1), "{nodes:?}");
        }
    }

    #[test]
    fn one_odd_node_takes_nothing_from_its_clique() {
        let nodes = [node("a.1", "", ""), node("a.1", "", "128"), node("", "a.1", "")];
        let plan = plan(nodes.iter(), &[("a.1".into(), 1)]);
        let nodes = vec![(CLIQUE_LABEL, "In", vec!["a.1".to_owned()])];
        assert_eq!(spec(&plan, "a.1"), &PoolSpec { channels: 128..256, nodes });
    }

    #[test]
    fn a_range_that_two_cliques_hold_is_reported() {
        let plan = plan([].iter(), &[("a.1".into(), 1), ("a.1".into(), 1), ("a.2".into(), 1)]);
        assert!(
            matches!(&plan.problems[..], [only] if only.contains("a.2 has channels from 128")),
            "{plan:?}"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn as_cliques_come_and_go_no_range_moves_or_is_shared(rounds in prop::collection::vec(prop::collection::vec("[ab]\\.[0-9]", 0..12), 1..8)) {
            let mut held: Vec<(String, u32)> = Vec::new();
            for cliques in rounds {
                // The cliques of domain `a` still have claims after their nodes are gone.
                held.retain(|(name, _)| name.starts_with('a') || cliques.contains(name));
                let nodes: Vec<_> = cliques.iter().map(|clique| node(clique, "", "")).collect();
                let pools = plan(nodes.iter(), &held).pools;
                prop_assert!(held.iter().all(|(name, range)| pools[name].range == *range));
                prop_assert!(cliques.iter().all(|name| pools[name].spec.is_some()));
                prop_assert_eq!(BTreeSet::from_iter(pools.iter().map(|(name, pool)| (domain_of(name), pool.range))).len(), pools.len());
                held = pools.into_iter().map(|(name, pool)| (name, pool.range)).collect();
            }
        }
    }
}
