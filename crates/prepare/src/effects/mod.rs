//! Effects: the changes that a claim makes to the node, besides holding devices.

mod effect;
mod gpu_settings;
mod imex;
mod mig;
mod mps;

pub use effect::{DriverNeed, Effect, Readiness};
pub use mig::FULL_EFFORT;

pub use self::mps::MPS_DIRECTORY;

/// A prepare applies the effects in this order, and a release undoes them in reverse.
pub const EFFECTS: [&dyn Effect; 4] =
    [&mig::Mig, &gpu_settings::GpuSettingsEffect, &self::mps::Mps, &imex::Imex];
