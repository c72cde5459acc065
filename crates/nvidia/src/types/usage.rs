//! Memory use, utilization and processes of a GPU or a MIG device.

use serde::{Deserialize, Serialize};

/// A device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// Without what the driver reserves.
    pub used_bytes: u64,
    /// All of it.
    pub total_bytes: u64,
}

/// Parts of the driver's last sample period, which is at most a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Utilization {
    /// In which a kernel ran.
    pub compute_percent: u32,
    /// In which memory was read or written.
    pub memory_percent: u32,
}

/// One MIG device's load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionUsage {
    /// The device.
    pub uuid: String,
    /// Its GPU instance.
    pub instance_id: u32,
    /// Its compute instance.
    pub compute_id: u32,
    /// Its GPU instance's, which all compute instances there share.
    pub memory: Option<Memory>,
}

/// One process on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessUsage {
    /// As the driver reports it. Only a caller in the host's PID namespace can rely on it.
    pub pid: u32,
    /// The device memory that it holds.
    pub used_bytes: Option<u64>,
    /// Its GPU instance, in MIG mode.
    pub instance_id: Option<u32>,
    /// Its compute instance, in MIG mode.
    pub compute_id: Option<u32>,
}
