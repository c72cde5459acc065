//! Groups the node's GPUs by NVLink connectivity.

use std::collections::{BTreeMap, BTreeSet};

use crate::nvml::Session;
use crate::nvml::protocol::{LinkFacts, Request};
use crate::types::{Gpu, PciAddress};

const SWITCHED: &str = "nvswitch";

/// A GPU that has an active link.
#[derive(Clone, Debug)]
struct Endpoint {
    switched: bool,
    /// The devices at the far ends of the GPU's links, including excluded and lost GPUs.
    neighbours: BTreeSet<PciAddress>,
}

/// Sets each GPU's NVLink group, and returns any problems. A failed query counts as no link.
pub(crate) fn assign_groups(session: &mut Session, gpus: &mut [Gpu]) -> Vec<String> {
    let (mut problems, mut ends, mut indexes) = (Vec::new(), BTreeMap::new(), Vec::new());
    let answers = session.query_all(gpus.iter().map(|gpu| Request::Links { index: gpu.index }).collect());
    for (gpu, answer) in gpus.iter().zip(answers) {
        match (answer, gpu.pci_address) {
            (Ok(LinkFacts { any_active: true, switched, neighbours }), Some(address)) => {
                let neighbours = neighbours.iter().flat_map(|bus_id| bus_id.parse()).collect();
                ends.insert(address, Endpoint { switched, neighbours });
                indexes.push((gpu.index, address));
            }
            (Err(error), _) => problems.push(format!("GPU {} has no NVLink group: {error}", gpu.index)),
            _ => {}
        }
    }

    // Query each pair, because a link to a switch proves no route: the fabric manager may be down, or may
    // have split the node.
    let pairs = indexes.iter().flat_map(|a| indexes.iter().map(move |b| (*a, *b)));
    let pairs = Vec::from_iter(pairs.filter(|(a, b)| a.1 < b.1));
    let requests = pairs.iter().map(|(a, b)| Request::AreLinked { index: a.0, peer: b.0 });
    let mut linked = BTreeSet::new();
    for ((a, b), answer) in pairs.iter().zip(session.query_all::<bool>(requests.collect())) {
        match answer {
            Ok(is_linked) => linked.extend(is_linked.then_some((a.1, b.1))),
            Err(error) => problems.push(format!("GPUs {} and {} count as not linked: {error}", a.0, b.0)),
        }
    }

    let mut groups = groups(&ends, &linked);
    for gpu in gpus {
        gpu.nvlink_group = gpu.pci_address.and_then(|address| groups.remove(&address));
        if let Some(end) = gpu.pci_address.and_then(|address| ends.get(&address)) {
            (gpu.is_switched, gpu.nvlink_neighbours) =
                (end.switched, end.neighbours.iter().copied().collect());
        }
    }
    problems
}

/// Splits the GPUs into cliques, so that any subset of a group is connected. Each pair in `linked` has the
/// lower address first.
fn groups(
    ends: &BTreeMap<PciAddress, Endpoint>,
    linked: &BTreeSet<(PciAddress, PciAddress)>,
) -> BTreeMap<PciAddress, String> {
    let mut cliques: Vec<Vec<PciAddress>> = Vec::new();
    for &gpu in ends.keys() {
        match cliques.iter_mut().find(|clique| clique.iter().all(|member| linked.contains(&(*member, gpu)))) {
            Some(clique) => clique.push(gpu),
            None => cliques.push(vec![gpu]),
        }
    }
    let mut groups = BTreeMap::new();
    for clique in cliques.iter().filter(|clique| clique.len() > 1) {
        let stable = Some(stable_name(clique, ends)).filter(|name| groups.values().all(|used| used != name));
        let name = stable.unwrap_or_else(|| named_after(clique[0]));
        groups.extend(clique.iter().map(|member| (*member, name.clone())));
    }
    groups
}

/// A group name that survives the loss of a member: `nvswitch`, or else the lowest address, even if that GPU
/// is absent now.
fn stable_name(clique: &[PciAddress], ends: &BTreeMap<PciAddress, Endpoint>) -> String {
    let members = || clique.iter().map(|member| &ends[member]);
    if members().all(|end| end.switched) {
        return SWITCHED.into();
    }
    let is_absent_member = |other: &&PciAddress| {
        !ends.contains_key(other) && members().all(|end| end.neighbours.contains(other))
    };
    named_after(ends[&clique[0]].neighbours.iter().filter(is_absent_member).fold(clique[0], |a, b| a.min(*b)))
}

fn named_after(address: PciAddress) -> String {
    format!("nvlink-{}", address.to_string().replace([':', '.'], "-"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn address(bus: u8) -> PciAddress {
        format!("0000:{bus:02x}:00.0").parse().unwrap()
    }

    /// The group of each GPU in `present`, on a board of eight.
    fn names(present: &[u8], switched: bool, wired: impl Fn(u8, u8) -> bool) -> Vec<Option<String>> {
        let neighbours =
            |gpu| (0..8).filter(|other| *other != gpu && wired(gpu, *other)).map(address).collect();
        let ends =
            present.iter().map(|&gpu| (address(gpu), Endpoint { switched, neighbours: neighbours(gpu) }));
        let pairs = (0..8).flat_map(|b| (0..b).map(move |a| (a, b)));
        let linked = pairs.filter(|&(a, b)| wired(a, b)).map(|(a, b)| (address(a), address(b)));
        let groups = groups(&ends.collect(), &linked.collect());
        present.iter().map(|gpu| groups.get(&address(*gpu)).cloned()).collect()
    }

    #[test]
    fn a_cube_mesh_is_two_groups_whose_names_outlast_any_member() {
        let mesh = |a: u8, b: u8| a / 4 == b / 4 || a % 4 == b % 4;
        let name = |gpu: &u8| Some(format!("nvlink-0000-0{}-00-0", gpu / 4 * 4));
        for absent in 0..=8 {
            let present = Vec::from_iter((0..8).filter(|gpu| *gpu != absent));
            assert_eq!(names(&present, false, mesh), Vec::from_iter(present.iter().map(name)));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn gpus_of_one_name_are_all_linked_and_no_link_is_left_unused(wires: u64, present: u8, switched: bool) {
            let wired = |a: u8, b: u8| wires >> (a.min(b) * 8 + a.max(b)) & 1 == 1;
            let present = Vec::from_iter((0..8).filter(|gpu| present >> gpu & 1 == 1));
            let named = Vec::from_iter(present.iter().copied().zip(names(&present, switched, wired)));
            for (gpu, name) in &named {
                let mut alike = named.iter().filter(|other| other.0 != *gpu && other.1 == *name).peekable();
                prop_assert!(name.is_none() || alike.peek().is_some());
                prop_assert!(alike.all(|other| wired(*gpu, other.0) == name.is_some()));
            }
        }
    }
}
