//! Lists the devices that each GPU can be allocated as.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use nvidia::{Gpu, Inventory, Placement};

use super::allocatable::{Allocatable, Kind};
use super::bus::Bus;
use super::location::DeviceLocation;

/// What the claims' records add to a scan of the hardware.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// A message for each claim whose record can't be read. The whole GPU of such a claim is withheld.
    pub unreadable: Vec<String>,
    /// The GPU instances that were created for claims, as GPU UUID and placement. They are destroyed with their claims.
    pub made: BTreeSet<(String, Placement)>,
    /// The UUIDs of GPUs that a claim holds under their name from before a reboot. The scheduler would consider them
    /// free.
    pub renamed: BTreeSet<String>,
    /// Hardware that must not be published although the scheduler considers it free, for example because it is still
    /// being restored, or because a claim from the Go driver uses it.
    pub withheld: Vec<DeviceLocation>,
}

/// How one GPU is published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// The GPU is published whole, or as the partitions that it already has.
    CurrentLayout,
    /// The GPU is also published as every partition that could be created on it, if the card allows that.
    OnDemand,
    Withdrawn,
}

/// A scan of the hardware, together with what the claims' records add to it.
#[derive(Clone, Copy)]
pub struct Catalogue<'a> {
    pub inventory: &'a Inventory,
    pub holdings: &'a Holdings,
    pub bus: &'a Bus,
}

/// A node without GPUs.
impl Default for Catalogue<'_> {
    fn default() -> Self {
        static NOTHING: LazyLock<(Inventory, Holdings, Bus)> = LazyLock::new(Default::default);
        Self { inventory: &NOTHING.0, holdings: &NOTHING.1, bus: &NOTHING.2 }
    }
}

impl<'a> Catalogue<'a> {
    /// Every GPU's devices in its current layout, without on-demand partitions. These devices don't overlap.
    pub fn present(self) -> impl Iterator<Item = Allocatable<'a>> {
        self.inventory.gpus.iter().flat_map(move |gpu| self.allocatable(gpu, Use::CurrentLayout))
    }

    /// One GPU's devices, in the order in which the scheduler should allocate them.
    pub fn allocatable(self, gpu: &'a Gpu, usage: Use) -> Vec<Allocatable<'a>> {
        let (others, on_demand) = (self.others_placements(gpu), usage == Use::OnDemand && can_partition(gpu));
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

    /// The placements of the GPU instances that were not created for a claim. On-demand partitioning never destroys
    /// these.
    pub(super) fn others_placements(self, gpu: &Gpu) -> Vec<Placement> {
        let all = gpu.mig.instances.iter().map(|instance| instance.placement);
        all.filter(|placement| !self.holdings.made.contains(&(gpu.uuid.clone(), *placement))).collect()
    }
}

/// Whether partitions can be created on demand. The plugin never makes a mode change that needs a GPU reset, so a card
/// that needs one qualifies only if it is already in MIG mode.
pub fn can_partition(gpu: &Gpu) -> bool {
    !gpu.mig.profiles.is_empty() && !gpu.mig.is_vgpu && (gpu.mig.enabled || gpu.mig.switchable)
}
