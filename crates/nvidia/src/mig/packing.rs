//! Where to put instances. A live one can't be moved, so each should leave the most room for others.

use super::{Mig, MigProfile, Placement, Resources};

impl Mig {
    /// A profile's placements, best first: each next one rules out the least of what is still possible.
    ///
    /// `taken` are placements that are in use for good. Those that they rule out are left out.
    pub fn packing_order(&self, profile: &MigProfile, taken: &[Placement]) -> Vec<Placement> {
        let is_free =
            |placement: &Placement, used: &[Placement]| used.iter().all(|other| !other.overlaps(*placement));
        let mut candidates: Vec<_> =
            profile.placements.iter().copied().filter(|at| is_free(at, taken)).collect();
        let mut used = taken.to_vec();
        while !candidates.is_empty() {
            let loss = |candidate: Placement| -> u32 {
                let possible = self
                    .profiles
                    .iter()
                    .flat_map(|other| other.placements.iter().map(|at| (*at, other.slices)));
                possible
                    .filter(|(at, _)| at.overlaps(candidate) && is_free(at, &used))
                    .map(|(_, slices)| slices)
                    .sum()
            };
            candidates.sort_by_key(|candidate| (loss(*candidate), *candidate));
            used.push(candidates.remove(0));
        }
        used.split_off(taken.len())
    }

    /// A placement for each of these profiles on an empty card, if they fit. The answer is always the same.
    ///
    /// The first profiles go to the `pinned` placements.
    pub fn arrange<'a>(
        &self,
        profiles: &[&'a MigProfile],
        pinned: &[Placement],
    ) -> Option<Vec<(&'a MigProfile, Placement)>> {
        let count = |profile: &MigProfile| profiles.iter().filter(|other| other.id == profile.id).count();
        if profiles.iter().any(|profile| count(profile) > profile.max_count as usize) {
            return None;
        }
        profiles.iter().map(|profile| profile.resources).try_fold(self.total(), Resources::without)?;

        let mut largest_first = profiles.to_vec();
        largest_first.get_mut(pinned.len()..)?.sort_by_key(|profile| {
            std::cmp::Reverse((profile.resources.memory_mib, profile.slices, profile.id))
        });
        let placements = self.place(&largest_first, pinned.into())?;
        Some(largest_first.into_iter().zip(placements).collect())
    }

    fn place(&self, profiles: &[&MigProfile], taken: Vec<Placement>) -> Option<Vec<Placement>> {
        let Some(profile) = profiles.get(taken.len()) else { return Some(taken) };
        let mut choices = self.packing_order(profile, &taken).into_iter();
        choices.find_map(|choice| self.place(profiles, [&taken[..], &[choice]].concat()))
    }
}
