//! A simulated NVIDIA GPU node: a host root with `dev`, `proc`, `sys` and a driver.
//!
//! The driver's `libnvidia-ml.so.1` has NVML's C ABI, so programs load it as they load NVIDIA's and
//! need no switch for it. Changes reach processes that have it loaded already.

mod daemons;
mod error;
mod guard;
mod imex;
mod install;
mod limits;
pub mod model;
mod node;
mod partition;
mod passthrough;
mod recording;
mod sharing;
mod xids;

pub use daemons::{Daemon, OpenGpus};
pub use error::Error;
pub use guard::refuse_real_driver;
pub use model::fabric::{Fabric, Phase};
pub use model::fabric_manager::Service;
pub use model::pci::Iommu;
pub use model::power::Power;
pub use model::profile::{PROFILES, Profile};
pub use model::sharing::{Nvlink, Process, Settings};
pub use model::state::{Effect, Fault, Gpu, Latency, State};
pub use node::{DEFAULT_DRIVER, Hardware, Node};
pub use passthrough::SYSFS_LIBRARY;
