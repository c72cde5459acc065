//! One GPU's MIG state, and where new instances fit on the GPU.

use serde::{Deserialize, Serialize};

use super::instance::GpuInstance;
use super::profile::{MigProfile, Placement, Resources};

/// A GPU's MIG state. For a card without MIG, everything is off and empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mig {
    /// Whether the card has MIG at all.
    pub supported: bool,
    /// Whether the GPU is in MIG mode, and so can't be used whole.
    pub enabled: bool,
    /// Whether MIG mode will be on after the next reset.
    pub pending: bool,
    /// Whether the mode changes without a reset, as it does from Hopper on.
    pub switchable: bool,
    /// Whether the GPU is a vGPU, whose mode and GPU instances only the hypervisor can change.
    pub is_vgpu: bool,
    /// The profiles, from small to large. Older cards report them only in MIG mode.
    pub profiles: Vec<MigProfile>,
    /// The GPU instances, sorted by placement.
    pub instances: Vec<GpuInstance>,
}

impl Mig {
    /// The profile with this ID.
    pub fn profile(&self, id: u32) -> Option<&MigProfile> {
        self.profiles.iter().find(|profile| profile.id == id)
    }

    /// The instance of this profile at this placement.
    pub fn instance_at(&self, profile_id: u32, placement: Placement) -> Option<&GpuInstance> {
        self.instances
            .iter()
            .find(|instance| (instance.profile_id, instance.placement) == (profile_id, placement))
    }

    /// The card's total resources, taken as the most of each kind that any profile uses.
    pub fn total(&self) -> Resources {
        let most = |amount: &dyn Fn(&Resources) -> u32| {
            self.profiles.iter().map(|p| amount(&p.resources)).max().unwrap_or(0)
        };
        Resources {
            memory_mib: self.profiles.iter().map(|profile| profile.resources.memory_mib).max().unwrap_or(0),
            engines: std::array::from_fn(|engine| most(&|resources| resources.engines[engine])),
        }
    }

    /// All of the card's memory slices.
    pub fn whole(&self) -> Placement {
        let ends = self
            .profiles
            .iter()
            .flat_map(|profile| &profile.placements)
            .map(|placement| placement.slices().end);
        Placement { start: 0, size: ends.max().unwrap_or(0) }
    }

    /// Whether the GPU instance has exactly one compute instance, of its full size.
    pub fn is_undivided(&self, instance: &GpuInstance) -> bool {
        matches!(&instance.computes[..], [only] if self.profile(instance.profile_id).is_some_and(|p| p.slices == only.slices))
    }

    /// A profile's free placements, best first. A running instance can't be moved, so the best placement is
    /// the one that rules out the fewest others.
    ///
    /// Placements that overlap `taken` are omitted.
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

    /// A placement for each of these profiles on an empty card, if they all fit. The result is deterministic.
    ///
    /// The first profiles get the `pinned` placements.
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
