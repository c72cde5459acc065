//! A GPU's power limit and clocks.

use serde::{Deserialize, Serialize};

/// An inclusive range of clocks in MHz, or of power limits in milliwatts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    /// The lowest value.
    pub min: u32,
    /// The highest value.
    pub max: u32,
}

impl Bounds {
    /// Whether `other` lies within these bounds.
    pub fn contains(self, other: Self) -> bool {
        self.min <= other.min && other.max <= self.max
    }
}

/// What a GPU's power limit is, and what the card allows. A field is `None` if the card lacks that control.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PowerRanges {
    /// The power limit that is set now.
    pub limit_milliwatts: Option<u32>,
    /// The power limits that can be set.
    pub milliwatts: Option<Bounds>,
    /// The supported graphics clocks.
    pub graphics_mhz: Option<Bounds>,
    /// The supported memory clocks.
    pub memory_mhz: Option<Bounds>,
}

/// One change to a GPU's power or clocks. NVML can't read a clock's lock back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PowerChange {
    /// Sets the power limit, in milliwatts.
    Limit(u32),
    /// Locks the graphics clock, or unlocks it for `None`.
    GraphicsClock(Option<Bounds>),
    /// Locks the memory clock, or unlocks it for `None`.
    MemoryClock(Option<Bounds>),
}
