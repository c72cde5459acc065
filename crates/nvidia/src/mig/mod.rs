//! MIG: how a GPU can be partitioned, and how it is. All of it comes from NVML, none from a table.

mod editor;
mod packing;

pub use editor::{Effort, MigEditor, MigError};
use serde::{Deserialize, Serialize};

use crate::kernel::Capability;

/// A run of memory slices. Two GPU instances conflict exactly if theirs overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Placement {
    /// The first slice.
    pub start: u32,
    /// How many.
    pub size: u32,
}

impl Placement {
    /// The slices.
    pub fn slices(self) -> std::ops::Range<u32> {
        self.start..self.start.saturating_add(self.size)
    }

    /// Whether the two share a slice.
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.slices().end && other.start < self.slices().end
    }
}

/// What an instance takes of its card, besides its placement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// Its memory.
    pub memory_mib: u64,
    /// Multiprocessors, copy engines, decoders, encoders, JPEG engines and optical flow engines.
    pub engines: [u32; 6],
}

impl Resources {
    /// What is left after taking `other`. `None` if that is more than there is.
    pub fn without(mut self, other: Self) -> Option<Self> {
        self.memory_mib = self.memory_mib.checked_sub(other.memory_mib)?;
        for (have, need) in self.engines.iter_mut().zip(other.engines) {
            *have = have.checked_sub(need)?;
        }
        Some(self)
    }
}

/// One size of GPU instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigProfile {
    /// Such as `1g.10gb+me`.
    pub name: String,
    /// Its `NVML_GPU_INSTANCE_PROFILE_*` value, which means the same on every model.
    pub index: u32,
    /// NVML's ID for it on this model.
    pub id: u32,
    /// Its compute slices: the 1 of `1g`.
    pub slices: u32,
    /// How many can exist at once.
    pub max_count: u32,
    /// What each takes.
    pub resources: Resources,
    /// Where one can be.
    pub placements: Vec<Placement>,
}

/// A share of a GPU's memory and engines. Without a compute instance it is unusable, but holds its place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInstance {
    /// Its number on its GPU.
    pub id: u32,
    /// Its profile's [`MigProfile::id`].
    pub profile_id: u32,
    /// Where it is.
    pub placement: Placement,
    /// What CUDA sees as devices.
    pub computes: Vec<ComputeInstance>,
}

/// A share of a GPU instance's multiprocessors.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeInstance {
    /// Its number in its GPU instance.
    pub id: u32,
    /// `MIG-…`.
    pub uuid: String,
    /// Its compute slices.
    pub slices: u32,
    /// Its multiprocessors.
    pub multiprocessors: u32,
}

/// A GPU's MIG state. For a card without MIG, everything is off and empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mig {
    /// Whether the card has MIG at all.
    pub supported: bool,
    /// Whether it is in MIG mode, and so not usable whole.
    pub enabled: bool,
    /// The mode that its next reset gives it.
    pub pending: bool,
    /// Whether the mode changes without a reset, as it does from Hopper on.
    pub switchable: bool,
    /// Whether it is a vGPU, whose mode and GPU instances only the hypervisor can change.
    pub is_vgpu: bool,
    /// From small to large. Older cards tell them only in MIG mode.
    pub profiles: Vec<MigProfile>,
    /// By placement.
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

    /// All that the card has to share out: the most of each kind that any profile takes.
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

    /// Whether an instance is one device, as a profile's name promises.
    pub fn is_undivided(&self, instance: &GpuInstance) -> bool {
        matches!(&instance.computes[..], [only] if self.profile(instance.profile_id).is_some_and(|p| p.slices == only.slices))
    }
}

/// A compute instance that a container can be given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Its GPU instance's profile.
    pub profile: MigProfile,
    /// Its GPU instance's placement.
    pub placement: Placement,
    /// Its GPU instance's ID.
    pub instance_id: u32,
    /// Itself.
    pub compute: ComputeInstance,
    /// What grants its GPU instance, and what grants itself.
    pub capabilities: [Capability; 2],
}

impl Partition {
    /// Whether other compute instances can share its GPU instance.
    pub fn is_shared(&self) -> bool {
        self.compute.slices < self.profile.slices
    }
}

/// The name that `nvidia-smi` shows. `index` is the `NVML_GPU_INSTANCE_PROFILE_*` value.
pub(crate) fn profile_name(index: u32, slices: u32, memory_mib: u64, gpu_memory_bytes: u64) -> String {
    let suffix = match index {
        7 | 8 => "+me",
        10..=12 | 17 => "+gfx",
        13 | 14 => "-me",
        15 | 16 => "+me.all",
        _ => "",
    };
    // The share of the card, rounded up to eighths, times the card's GiB, rounded to the nearest.
    let eighths = memory_mib.saturating_mul(8 << 20).div_ceil(gpu_memory_bytes.max(1));
    format!(
        "{slices}g.{}gb{suffix}",
        eighths.saturating_mul(gpu_memory_bytes.div_ceil(1 << 30)).saturating_add(4) / 8
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn profiles_are_named_as_nvidia_smi_names_them() {
        for (index, slices, memory_mib, total_mib, name) in [
            (0, 1, 4864, 40960, "1g.5gb"),
            (7, 1, 9984, 81559, "1g.10gb+me"),
            (1, 2, 33280, 143_771, "2g.35gb"),
            (15, 1, 24192, 97887, "1g.24gb+me.all"),
            (14, 2, 48512, 97887, "2g.48gb-me"),
        ] {
            assert_eq!(super::profile_name(index, slices, memory_mib, total_mib << 20), name);
        }
    }
}
