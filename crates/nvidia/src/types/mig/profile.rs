//! MIG profiles: the sizes of GPU instance that a card offers, and where each fits.

use serde::{Deserialize, Serialize};

/// A range of memory slices. Two GPU instances conflict if and only if their placements overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Placement {
    /// The first slice.
    pub start: u32,
    /// The number of slices.
    pub size: u32,
}

impl Placement {
    /// The indexes of the slices.
    pub fn slices(self) -> std::ops::Range<u32> {
        self.start..self.start.saturating_add(self.size)
    }

    /// Whether the two placements share a slice.
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.slices().end && other.start < self.slices().end
    }
}

/// The memory and engines that a GPU instance uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// Memory, in MiB.
    pub memory_mib: u64,
    /// Multiprocessors, copy engines, decoders, encoders, JPEG engines and optical flow engines.
    pub engines: [u32; 6],
}

impl Resources {
    /// The resources left after subtracting `other`. `None` if `other` does not fit.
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
    /// The `NVML_GPU_INSTANCE_PROFILE_*` value, which means the same on every GPU model.
    pub index: u32,
    /// NVML's profile ID, which depends on the GPU model.
    pub id: u32,
    /// The number of compute slices: the 1 of `1g`.
    pub slices: u32,
    /// How many instances of the profile can exist at once.
    pub max_count: u32,
    /// What each instance uses.
    pub resources: Resources,
    /// The placements that an instance can have.
    pub placements: Vec<Placement>,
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
    // The profile's share of the memory, rounded up to eighths, times the GPU's GiB, rounded to the nearest.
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
