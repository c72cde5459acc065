//! Whether a device that no claim holds is clean enough for the next pod.

use std::collections::BTreeMap;

use nvidia::{Gpu, GpuUsage, Memory, Placement, ProcessUsage};
use serde::{Deserialize, Serialize};

use crate::devices::DeviceLocation;

/// How far the memory of no process may rise above its level before the claim.
const MARGIN_MIB: u64 = 512;
/// Smaller changes of that level are not worth a write.
const LEVEL_STEP_MIB: u64 = 64;

/// What is known about one GPU's unclaimed devices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HandOver {
    /// The rest is valid only for this load of the driver.
    pub driver_load: String,
    /// The MiB that no process accounted for when each device was last seen free and clean, by the device's UUID.
    pub levels: BTreeMap<String, u64>,
    pub leftovers: Vec<Leftover>,
    /// When the GPU's leftovers were first seen, in seconds since 1970.
    pub since: i64,
    /// Whether the leftovers have outlasted their grace time, so that their devices are withdrawn.
    pub is_withdrawn: bool,
}

/// Something that keeps a device from its next pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leftover {
    #[serde(flatten)]
    pub location: DeviceLocation,
    pub cause: String,
    /// The process that `cause` names.
    pub pid: Option<u32>,
}

/// A whole GPU or a partition, and what runs on it.
pub struct DeviceLoad<'a> {
    pub location: DeviceLocation,
    pub uuid: &'a str,
    pub processes: Vec<&'a ProcessUsage>,
    /// Whether NVML has told how much memory is in use.
    pub has_memory: bool,
    /// The MiB in use that no process accounts for. `None` if that is unknown or proves nothing.
    pub unaccounted_mib: Option<u64>,
}

/// Splits a GPU's load by the devices that a scan has shown. A partition that the scan lacks is left out.
pub fn loads<'a>(gpu: &Gpu, usage: &'a GpuUsage) -> Vec<DeviceLoad<'a>> {
    let load = |placement: Option<Placement>, uuid, instance: Option<u32>, memory: Option<Memory>| {
        let on_it = |process: &&ProcessUsage| instance.is_none() || process.instance_id == instance;
        let processes = Vec::from_iter(usage.processes.iter().flatten().filter(on_it));
        let accounted = processes.iter().map(|process| process.used_bytes).sum::<Option<u64>>();
        let unaccounted =
            memory.zip(accounted).map(|(memory, bytes)| memory.used_bytes.saturating_sub(bytes) >> 20);
        let location = DeviceLocation { gpu: gpu.uuid.clone(), placement };
        DeviceLoad {
            location,
            uuid,
            processes,
            has_memory: memory.is_some(),
            unaccounted_mib: unaccounted.filter(|_| usage.can_attribute_memory),
        }
    };
    if !gpu.mig.enabled && usage.partitions.is_empty() {
        return vec![load(None, usage.uuid.as_str(), None, usage.memory)];
    }
    let partitions = usage.partitions.iter().filter_map(|measured| {
        let partition = gpu.partitions.iter().find(|partition| partition.compute.uuid == measured.uuid)?;
        Some(load(
            Some(partition.placement),
            measured.uuid.as_str(),
            Some(measured.instance_id),
            measured.memory,
        ))
    });
    partitions.collect()
}

impl HandOver {
    /// Describes a device's unaccounted memory, if that is well above its level before the claim.
    pub fn leaked_memory(&self, load: &DeviceLoad<'_>) -> Option<String> {
        let before = *self.levels.get(load.uuid)?;
        if !load.has_memory {
            return Some("its memory can't be checked".into());
        }
        let now = load.unaccounted_mib?;
        (now > before + MARGIN_MIB).then(|| {
            format!(
                "{now} MiB of its memory are in use by no process, and {before} MiB were before the claim"
            )
        })
    }

    /// Notes the level of a device that is free and clean.
    pub fn note_level(&mut self, load: &DeviceLoad<'_>) {
        let is_new =
            |now: &u64| self.levels.get(load.uuid).is_none_or(|level| level.abs_diff(*now) >= LEVEL_STEP_MIB);
        if let Some(now) = load.unaccounted_mib.filter(is_new) {
            self.levels.insert(load.uuid.into(), now);
        }
    }
}
