//! Time-slicing and MPS: what a claim asks for, the GPU settings that this takes, and the daemons.

mod daemons;
mod plan;
mod settings;

use std::num::NonZeroU64;
use std::path::PathBuf;

pub use daemons::{MPS_DIRECTORY, MpsError};
pub use plan::{SharingPolicy, SharingRefusal};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use settings::GpuSettings;

/// A device's part in an MPS control daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldMps {
    /// It follows from the daemon's devices, so claims that share one find the same daemon.
    pub daemon: String,
    pub pipe: PathBuf,
    pub shm: PathBuf,
    pub multi_user: bool,
    /// Other claims may use the daemon too. The limits are then this claim's variables, and not its defaults.
    pub is_share: bool,
    pub thread_percentage: Option<u8>,
    pub memory_limit_mib: Option<NonZeroU64>,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}
