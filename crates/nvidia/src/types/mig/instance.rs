//! The GPU instances and compute instances that exist on a card.

use serde::{Deserialize, Serialize};

use super::profile::{MigProfile, Placement};
use crate::types::device_node::Capability;

/// A share of a GPU's memory and engines. Without a compute instance it is unusable, but still occupies its
/// placement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInstance {
    /// The GPU instance ID, unique on its GPU.
    pub id: u32,
    /// The [`MigProfile::id`] of the instance's profile.
    pub profile_id: u32,
    /// The memory slices that the instance occupies.
    pub placement: Placement,
    /// The compute instances, each of which CUDA sees as a device.
    pub computes: Vec<ComputeInstance>,
}

/// A share of a GPU instance's multiprocessors.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeInstance {
    /// The compute instance ID, unique in its GPU instance.
    pub id: u32,
    /// The MIG device's UUID, `MIG-…`.
    pub uuid: String,
    /// The number of compute slices.
    pub slices: u32,
    /// The number of multiprocessors.
    pub multiprocessors: u32,
}

/// A MIG device: a compute instance that a container can be given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    /// The GPU instance's profile.
    pub profile: MigProfile,
    /// The GPU instance's placement.
    pub placement: Placement,
    /// The GPU instance's ID.
    pub instance_id: u32,
    /// The compute instance.
    pub compute: ComputeInstance,
    /// The capabilities of the GPU instance and of the compute instance, in that order.
    pub capabilities: [Capability; 2],
}

impl Partition {
    /// Whether other compute instances can share its GPU instance.
    pub fn is_shared(&self) -> bool {
        self.compute.slices < self.profile.slices
    }
}
