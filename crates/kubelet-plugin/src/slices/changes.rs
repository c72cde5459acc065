//! The fewest writes that turn the stored slices into the wanted ones.

use k8s_openapi::api::resource::v1::{ResourceSlice, ResourceSliceSpec};

/// In the order in which they are to be made.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Changes {
    pub(super) delete: Vec<ResourceSlice>,
    /// Updates, which have a resource version, and creates.
    pub(super) write: Vec<ResourceSlice>,
}

/// `as_stored` gives the form that the API server is known to turn a wanted spec into.
pub(super) fn between<'a>(
    mut stored: Vec<ResourceSlice>,
    wanted: &'a [(String, ResourceSliceSpec)],
    as_stored: impl Fn(&'a ResourceSliceSpec) -> &'a ResourceSliceSpec,
) -> Changes {
    let newest = stored.iter().map(|slice| slice.spec.pool.generation).max().unwrap_or(0);
    let mut slices = Vec::new();
    for (name, spec) in wanted {
        // A slice can't move to another pool, so one that is in another is replaced.
        let is_it = |slice: &ResourceSlice| {
            slice.metadata.name.as_ref() == Some(name) && slice.spec.pool.name == spec.pool.name
        };
        let existing = stored.iter().position(is_it).map(|at| stored.swap_remove(at));
        let is_current =
            existing.as_ref().is_some_and(|slice| slice.spec == at_generation(as_stored(spec), newest));
        let mut metadata = existing.map(|slice| slice.metadata).unwrap_or_default();
        metadata.name = Some(name.clone());
        slices.push((ResourceSlice { metadata, spec: spec.clone() }, is_current));
    }

    // One update is atomic by itself. For more, a new generation hides the pool until all are made.
    let stale: Vec<_> = slices.iter().filter(|(_, is_current)| !is_current).collect();
    let is_atomic =
        stale.len() <= 1 && stale.iter().all(|(slice, _)| slice.metadata.resource_version.is_some());
    let generation = if is_atomic { newest } else { newest.saturating_add(1) };
    slices.retain(|(_, is_current)| !(is_atomic && *is_current));
    let write = slices
        .into_iter()
        .map(|(slice, _)| ResourceSlice { spec: at_generation(&slice.spec, generation), ..slice });
    Changes { delete: stored, write: write.collect() }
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
    use crate::Pool;

    fn wanted(names: impl IntoIterator<Item = usize>) -> Vec<(String, ResourceSliceSpec)> {
        let devices = names.into_iter().map(|n| Device { name: format!("d{n}"), ..Default::default() });
        Pool::new(devices.collect()).slices(
            "d.example",
            "node",
            crate::slices::layout::Layout::WithoutCounters,
        )
    }

    fn stored(wanted: &[(String, ResourceSliceSpec)]) -> Vec<ResourceSlice> {
        let mut slices = between(Vec::new(), wanted, |spec| spec).write;
        slices.iter_mut().for_each(|slice| slice.metadata.resource_version = Some("1".into()));
        slices
    }

    /// How many are deleted, and the generations of those written.
    fn summary(stored: Vec<ResourceSlice>, wanted: &[(String, ResourceSliceSpec)]) -> (usize, Vec<i64>) {
        let changes = between(stored, wanted, |spec| spec);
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
    fn another_writers_slices_are_replaced_at_a_later_generation() {
        let mut theirs = stored(&wanted(0..8));
        theirs[0].metadata.name = Some("node-d.example-x7k2p".into());
        theirs[0].spec.pool.generation = 7;
        assert_eq!(summary(theirs, &wanted(0..8)), (1, vec![8]));
    }
}
