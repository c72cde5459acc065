//! The GPU instances and compute instances that exist on a card.

use serde::{Deserialize, Serialize};

use super::profile::{MigProfile, Placement};
use crate::types::device_node::Capability;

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
