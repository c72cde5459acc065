//! Effects: the changes that a claim makes to the node, besides holding devices.

mod clean_gpu;
mod effect;
mod fabric_partition;
mod go_metadata;
mod gpu_settings;
mod imex;
mod metadata;
mod mig;
mod mps;
mod power;
mod share;
mod vfio;

pub use effect::{DriverNeed, Effect, Readiness};
pub use fabric_partition::reconcile as reconcile_fabric;
pub use metadata::mount as metadata_mount;

/// A prepare applies the effects in this order, and a release undoes them in reverse.
pub const EFFECTS: [&dyn Effect; 11] = [
    &clean_gpu::CleanGpu,
    &fabric_partition::FabricPartition,
    &metadata::Metadata,
    &go_metadata::GoMetadata,
    &mig::Mig,
    &gpu_settings::GpuSettingsEffect,
    &power::Power,
    &share::Share,
    &self::mps::Mps,
    &imex::Imex,
    &vfio::Vfio,
];
