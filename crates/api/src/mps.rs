//! The settings of an MPS control daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroU64;

/// `mpsConfig`. The default sets no limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MpsConfig {
    /// `defaultActiveThreadPercentage`: the part of a device's threads that each client may use.
    pub thread_percentage: Option<Percentage>,
    /// `defaultPinnedDeviceMemoryLimit`: what each client may allocate on each device.
    pub memory_limit: Option<MemoryLimit>,
    /// `defaultPerDevicePinnedMemoryLimit`: overrides `memory_limit` for single devices.
    pub device_memory_limits: BTreeMap<DeviceKey, MemoryLimit>,
    /// `multiUser`: whether clients with different user IDs share one server.
    pub multi_user: bool,
}

/// A whole number from 0 to 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Percentage(u8);

/// A number of whole MiB, at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemoryLimit(NonZeroU64);

/// One device of a group: its UUID, or its index among the group's sorted UUIDs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceKey(String);

/// Why the per-device limits don't fit a group of devices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitError {
    /// A key matches no device in the group.
    #[error(
        "sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit has the key \"{key}\", but the config's devices are {}; \
         use one of those UUIDs, or an index below {}", .group.join(", "), .group.len()
    )]
    UnknownDevice {
        /// The key that matches no device.
        key: DeviceKey,
        /// The UUIDs, sorted.
        group: Vec<String>,
    },
    /// Two keys set different limits for the same device.
    #[error(
        "sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit has two limits for {uuid}, one of them under \"{key}\"; remove one"
    )]
    Conflict {
        /// One of the two keys.
        key: DeviceKey,
        /// The device.
        uuid: String,
    },
}

impl MpsConfig {
    /// The memory limit for the device `uuid`. `group` holds the UUIDs, in any order, of all devices that
    /// this config applies to. Every key is checked, so all devices of a group get the same error.
    pub fn memory_limit_of(
        &self,
        uuid: &str,
        group: &[impl AsRef<str>],
    ) -> Result<Option<MemoryLimit>, LimitError> {
        let sorted = Vec::from_iter(group.iter().map(AsRef::as_ref).collect::<BTreeSet<_>>());
        let mut limits = BTreeMap::new();
        for (key, limit) in &self.device_memory_limits {
            let device = key.find_in(&sorted).ok_or_else(|| LimitError::UnknownDevice {
                key: key.clone(),
                group: sorted.iter().map(ToString::to_string).collect(),
            })?;
            if limits.insert(device, *limit).is_some_and(|other| other != *limit) {
                return Err(LimitError::Conflict { key: key.clone(), uuid: device.into() });
            }
        }
        Ok(limits.get(uuid).copied().or(self.memory_limit))
    }
}

impl Percentage {
    /// The percentage as a number.
    pub fn get(self) -> u8 {
        self.0
    }
}

impl TryFrom<u64> for Percentage {
    type Error = &'static str;

    fn try_from(number: u64) -> Result<Self, Self::Error> {
        u8::try_from(number)
            .ok()
            .filter(|number| *number <= 100)
            .map(Self)
            .ok_or("a percentage is at most 100")
    }
}

impl MemoryLimit {
    /// Rounds down to whole MiB. `None` below 1 MiB.
    pub fn from_bytes(bytes: u64) -> Option<Self> {
        NonZeroU64::new(bytes >> 20).map(Self)
    }

    /// The limit in MiB, which MPS takes with the suffix `M`.
    pub fn mib(self) -> u64 {
        self.0.get()
    }
}

impl DeviceKey {
    fn find_in<'a>(&self, sorted: &[&'a str]) -> Option<&'a str> {
        match self.0.parse::<usize>() {
            Ok(index) => sorted.get(index).copied(),
            Err(_) => sorted.iter().copied().find(|uuid| *uuid == self.0),
        }
    }
}

impl TryFrom<String> for DeviceKey {
    type Error = &'static str;

    fn try_from(key: String) -> Result<Self, Self::Error> {
        let is_id = |id: &str| (1..=64).contains(&id.len()) && id.chars().all(|c| c.is_ascii_graphic());
        let is_uuid = key.strip_prefix("GPU-").or(key.strip_prefix("MIG-")).is_some_and(is_id);
        if is_uuid || key.parse::<u32>().is_ok() {
            Ok(Self(key))
        } else {
            Err("a key must be an index, or a UUID that starts with GPU- or MIG-")
        }
    }
}

impl fmt::Display for DeviceKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
