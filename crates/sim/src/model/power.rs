//! A GPU's power limit and locked clocks.

use std::ops::RangeInclusive;

/// The power limits that every simulated card accepts. It starts at the highest.
pub const WATTS: RangeInclusive<u32> = 200..=700;
/// The graphics clocks that it supports, in steps of [`GRAPHICS_STEP_MHZ`].
pub const GRAPHICS_MHZ: RangeInclusive<u32> = 345..=1980;
/// The distance between two supported graphics clocks.
pub const GRAPHICS_STEP_MHZ: usize = 15;
/// The memory clocks that it supports, highest first.
pub const MEMORY_MHZ: [u32; 2] = [2619, 1593];

/// A reset or a driver reload restores the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Power {
    /// The power limit.
    pub watts: u32,
    /// The lowest and the highest graphics clock, if it is locked.
    pub graphics_mhz: Option<(u32, u32)>,
    /// The lowest and the highest memory clock, if it is locked.
    pub memory_mhz: Option<(u32, u32)>,
}

impl Default for Power {
    fn default() -> Self {
        Self { watts: *WATTS.end(), graphics_mhz: None, memory_mhz: None }
    }
}
