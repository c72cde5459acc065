//! The fewest writes that turn one pool's stored slices into the wanted ones.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::{ResourceSlice, ResourceSliceSpec};

/// The deletions must be made before the writes.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Changes {
    pub(super) delete: Vec<ResourceSlice>,
    /// Updates, which have a resource version, and creates.
    pub(super) write: Vec<ResourceSlice>,
}

/// When a pool's generation rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Generations {
    /// Only if the pool would be wrong between two writes. This saves rewriting every slice of a node for a few devices.
    WhenNeeded,
    /// With every write, counting from the slices that stay. Cluster-wide pools use this.
    OnEveryChange,
}

/// `as_stored` gives the form in which the API server is known to store a wanted spec.
pub(super) fn between<'a>(
    mut stored: Vec<ResourceSlice>,
    wanted: &'a [(String, ResourceSliceSpec)],
    generations: Generations,
    as_stored: impl Fn(&'a ResourceSliceSpec) -> &'a ResourceSliceSpec,
) -> Changes {
    let has_name = |slice: &ResourceSlice, name: &String| slice.metadata.name.as_ref() == Some(name);
    let counts = |slice: &&ResourceSlice| {
        generations == Generations::WhenNeeded || wanted.iter().any(|(name, _)| has_name(slice, name))
    };
    let newest = stored.iter().filter(counts).map(|slice| slice.spec.pool.generation).max().unwrap_or(0);
    let mut slices = Vec::new();
    let mut are_independent = generations == Generations::WhenNeeded
        && stored.len() == wanted.len()
        && stored.iter().all(|slice| slice.spec.pool.generation == newest);
    for (name, spec) in wanted {
        let existing = stored.iter().position(|slice| has_name(slice, name)).map(|at| stored.swap_remove(at));
        let is_current =
            existing.as_ref().is_some_and(|slice| slice.spec == at_generation(as_stored(spec), newest));
        are_independent &=
            is_current || existing.as_ref().is_some_and(|old| is_independent(&old.spec, spec, wanted));
        let mut metadata = existing.map(|slice| slice.metadata).unwrap_or_default();
        metadata.name = Some(name.clone());
        slices.push((ResourceSlice { metadata, spec: spec.clone() }, is_current));
    }

    // A single update is atomic. For writes that depend on each other, a new generation hides the pool from the scheduler
    // until all are done.
    let stale: Vec<_> = slices.iter().filter(|(_, is_current)| !is_current).collect();
    let keeps_generation = match stale[..] {
        [] => true,
        [(only, _)] => generations == Generations::WhenNeeded && only.metadata.resource_version.is_some(),
        _ => are_independent,
    };
    let generation = if keeps_generation { newest } else { newest.saturating_add(1) };
    slices.retain(|(_, is_current)| !(keeps_generation && *is_current));
    let write = slices
        .into_iter()
        .map(|(slice, _)| ResourceSlice { spec: at_generation(&slice.spec, generation), ..slice });
    Changes { delete: stored, write: write.collect() }
}

/// Whether the pool stays valid whichever of its slices are updated before this one. That fails if a device moves to
/// another slice, or if the slice's counters change, which other slices' devices may consume.
fn is_independent(
    old: &ResourceSliceSpec,
    new: &ResourceSliceSpec,
    wanted: &[(String, ResourceSliceSpec)],
) -> bool {
    fn names(spec: &ResourceSliceSpec) -> BTreeSet<&str> {
        spec.devices.iter().flatten().map(|device| device.name.as_str()).collect()
    }
    let leaving = &names(old) - &names(new);
    old.pool.resource_slice_count == new.pool.resource_slice_count
        && old.shared_counters == new.shared_counters
        && wanted.iter().all(|(_, other)| leaving.is_empty() || names(other).is_disjoint(&leaving))
}

pub(super) fn at_generation(spec: &ResourceSliceSpec, generation: i64) -> ResourceSliceSpec {
    let mut spec = spec.clone();
    spec.pool.generation = generation;
    spec
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::Device;

    use super::*;
    use crate::slices::layout::{self, Layout};
    use crate::slices::pool::Pool;
    use crate::slices::scope::Scope;

    fn wanted(names: impl IntoIterator<Item = usize>) -> Vec<(String, ResourceSliceSpec)> {
        let devices = names.into_iter().map(|n| Device { name: format!("d{n}"), ..Default::default() });
        layout::slices(
            &Scope::new("d.example", Some("node")),
            "node",
            &Pool::new(devices.collect()),
            Layout::WithoutCounters,
        )
    }

    fn stored(wanted: &[(String, ResourceSliceSpec)]) -> Vec<ResourceSlice> {
        let mut slices = between(Vec::new(), wanted, Generations::WhenNeeded, |spec| spec).write;
        slices.iter_mut().for_each(|slice| slice.metadata.resource_version = Some("1".into()));
        slices
    }

    /// How many are deleted, and the generations of those written.
    fn summary(stored: Vec<ResourceSlice>, wanted: &[(String, ResourceSliceSpec)]) -> (usize, Vec<i64>) {
        let changes = between(stored, wanted, Generations::WhenNeeded, |spec| spec);
        (changes.delete.len(), changes.write.iter().map(|slice| slice.spec.pool.generation).collect())
    }

    #[test]
    fn the_generation_rises_only_when_one_update_is_not_enough() {
        let two = stored(&wanted(0..200));
        assert_eq!(summary(two.clone(), &wanted(0..200)), (0, vec![]));
        assert_eq!(summary(two.clone(), &wanted(0..199)), (0, vec![1]));
        assert_eq!(summary(two.clone(), &wanted(1..200)), (0, vec![2, 2]));
        assert_eq!(summary(two.clone(), &wanted(0..8)), (1, vec![1]));
        assert_eq!(summary(two[..1].to_vec(), &wanted(0..200)), (0, vec![2, 2]));
    }

    #[test]
    fn devices_that_change_in_their_own_slices_leave_the_other_slices_alone() {
        let (three, mut changed) = (stored(&wanted(0..300)), wanted(0..299));
        changed[0].1.devices.as_mut().unwrap()[0].attributes = Some(Default::default());
        assert_eq!(summary(three.clone(), &changed), (0, vec![1, 1]));
        changed[0].1.shared_counters = Some(Vec::new());
        assert_eq!(summary(three, &changed), (0, vec![2, 2, 2]));
    }

    #[test]
    fn another_writers_slices_are_replaced_at_a_later_generation() {
        let mut theirs = stored(&wanted(0..8));
        theirs[0].metadata.name = Some("node-d.example-x7k2p".into());
        theirs[0].spec.pool.generation = 7;
        assert_eq!(summary(theirs, &wanted(0..8)), (1, vec![8]));
    }
}
