//! MIG profiles: the sizes of GPU instance that a card offers, and where each fits.

use serde::{Deserialize, Serialize};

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
