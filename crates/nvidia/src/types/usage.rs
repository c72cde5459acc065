//! Memory use, utilization and processes of a GPU or a MIG device.

use serde::{Deserialize, Serialize};

/// A device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// Memory in use, not counting what the driver reserves.
    pub used_bytes: u64,
    /// Total memory.
    pub total_bytes: u64,
}

/// Utilization during the driver's last sample period, which is at most a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Utilization {
    /// The share of time in which a kernel ran.
    pub compute_percent: u32,
}

/// One MIG device's load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionUsage {
    /// The MIG device's UUID.
    pub uuid: String,
    /// The GPU instance ID.
    pub instance_id: u32,
    /// The compute instance ID.
    pub compute_id: u32,
    /// The GPU instance's memory, which all of its compute instances share.
    pub memory: Option<Memory>,
}

/// One process on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessUsage {
    /// The PID that the driver reports. It is reliable only for a caller in the host's PID namespace.
    pub pid: u32,
    /// The device memory that the process holds.
    pub used_bytes: Option<u64>,
    /// The GPU instance ID, in MIG mode.
    pub instance_id: Option<u32>,
    /// The compute instance ID, in MIG mode.
    pub compute_id: Option<u32>,
    /// Whether the process has a graphics context, as a display server does.
    pub is_graphics: bool,
    /// Whether the process has a compute context, or is an MPS client.
    pub is_compute: bool,
}
