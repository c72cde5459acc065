//! Which devices each GPU can be handed out as.

use std::collections::BTreeSet;

use nvidia::{Gpu, Inventory, Placement};

use super::allocatable::{Allocatable, Kind};
use super::location::DeviceLocation;

/// What the records add to a look at the hardware.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// A message for each holder whose record can't be read. All of its GPU is withheld.
    pub unreadable: Vec<String>,
    /// The instances that were made for claims, by GPU UUID. They go when their claims do.
    pub made: BTreeSet<(String, Placement)>,
    /// GPUs that a claim holds under the name they had before a reboot. The scheduler takes them for free.
    pub renamed: BTreeSet<String>,
    /// What the scheduler takes for free, but is still being restored or is in use under the Go driver's terms.
    pub withheld: Vec<DeviceLocation>,
}

/// How one GPU is handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Whole, or as the partitions that it has.
    AsItIs,
    /// Also as any partition that it could have, if the card allows that.
    OnDemand,
    Withdrawn,
}

/// A look at the hardware, with what the records add.
#[derive(Clone, Copy)]
pub struct Catalogue<'a> {
    pub inventory: &'a Inventory,
    pub holdings: &'a Holdings,
}

impl<'a> Catalogue<'a> {
    /// Every GPU's devices as they are, which don't overlap.
    pub fn present(self) -> impl Iterator<Item = Allocatable<'a>> {
        self.inventory.gpus.iter().flat_map(move |gpu| self.allocatable(gpu, Use::AsItIs))
    }

    /// One GPU's devices, in the order in which they should be used.
    pub fn allocatable(self, gpu: &'a Gpu, usage: Use) -> Vec<Allocatable<'a>> {
        let (others, on_demand) = (self.others_placements(gpu), usage == Use::OnDemand && can_cut(gpu));
        let is_whole = !gpu.mig.enabled || on_demand && gpu.mig.switchable && others.is_empty();
        let existing = gpu.partitions.iter().filter(|partition| others.contains(&partition.placement));
        let possible = gpu.mig.profiles.iter().filter(|_| on_demand).flat_map(|profile| {
            gpu.mig
                .packing_order(profile, &others)
                .into_iter()
                .map(move |placement| Kind::OnDemand(profile, placement))
        });
        let kinds =
            is_whole.then_some(Kind::Whole).into_iter().chain(existing.map(Kind::Existing)).chain(possible);
        kinds.filter(|_| usage != Use::Withdrawn).map(|kind| Allocatable { gpu, kind }).collect()
    }

    /// The instances that someone else made. They are never destroyed on demand.
    pub(super) fn others_placements(self, gpu: &Gpu) -> Vec<Placement> {
        let all = gpu.mig.instances.iter().map(|instance| instance.placement);
        all.filter(|placement| !self.holdings.made.contains(&(gpu.uuid.clone(), *placement))).collect()
    }
}

/// A mode that needs a reset is never switched, so such a card is cut only if it is in MIG mode already.
fn can_cut(gpu: &Gpu) -> bool {
    !gpu.mig.profiles.is_empty() && !gpu.mig.is_vgpu && (gpu.mig.enabled || gpu.mig.switchable)
}
