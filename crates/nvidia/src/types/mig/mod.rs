//! MIG profiles and instances. All of this data comes from NVML, so a new GPU model needs no table here.

mod instance;
mod profile;
mod state;

pub use instance::{ComputeInstance, GpuInstance, Partition};
pub(crate) use profile::profile_name;
pub use profile::{MigProfile, Placement, Resources};
pub use state::Mig;
