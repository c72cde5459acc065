//! Which of an allocation's configs applies to a device.

use std::fmt;

use k8s_openapi::api::resource::v1::DeviceAllocationConfiguration;

use crate::{Config, DeviceType, Kind, Mistakes};

/// Where a config comes from. A claim's config takes precedence over its class's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The DeviceClass.
    Class,
    /// The ResourceClaim.
    Claim,
}

impl Source {
    pub(crate) fn of(entry: &DeviceAllocationConfiguration) -> Self {
        if entry.source == "FromClass" { Self::Class } else { Self::Claim }
    }
}

/// One config of an allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The config's index in the allocation's list, counting other drivers' entries. Devices that get the
    /// same config form a group, and are configured together.
    pub index: usize,
    /// Where the config comes from.
    pub source: Source,
    /// The requests that the config names. If empty, the config applies to every device that its kind suits.
    pub requests: Vec<String>,
    /// The decoded config.
    pub config: Config,
}

/// The configs of an allocation that are invalid, each with its index and source.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct BadEntries(pub Vec<(usize, Source, Mistakes)>);

/// The winning config names a device's request, but is for another type of device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a {kind} names the request {request:?}, which is for {device}; use a {}, or name another request",
    .device.kind()
)]
pub struct Unsuited {
    /// The config's [`Entry::index`].
    pub index: usize,
    /// The config's kind.
    pub kind: Kind,
    /// The device's request.
    pub request: String,
    /// The device's type.
    pub device: DeviceType,
}

/// Decodes the configs for `driver` in `status.allocation.devices.config`. All must be valid, even a config
/// that applies to no device.
pub fn entries(driver: &str, configs: &[DeviceAllocationConfiguration]) -> Result<Vec<Entry>, BadEntries> {
    let (mut valid, mut invalid) = (Vec::new(), Vec::new());
    for (index, entry) in configs.iter().enumerate() {
        let Some(opaque) = entry.opaque.as_ref().filter(|opaque| opaque.driver == driver) else { continue };
        let source = Source::of(entry);
        let requests = entry.requests.clone().unwrap_or_default();
        match Config::decode(&opaque.parameters.0) {
            Ok(config) => valid.push(Entry { index, source, requests, config }),
            Err(mistakes) => invalid.push((index, source, mistakes)),
        }
    }
    if invalid.is_empty() { Ok(valid) } else { Err(BadEntries(invalid)) }
}

/// The config for a device that was allocated for `request`, such as `gpu` or `gpu/large`.
///
/// Among the configs that apply, the claim's last one wins, or else the class's last one. Configs are not
/// merged, and a more specific one has no priority. `None` means that the device is left as it is.
pub fn winner<'a>(
    entries: &'a [Entry],
    request: &str,
    device: DeviceType,
) -> Result<Option<&'a Entry>, Unsuited> {
    let suits = |entry: &Entry| entry.config.kind() == device.kind();
    let applies = |entry: &&Entry| match &entry.requests[..] {
        [] => suits(entry),
        named => named.iter().any(|name| reaches(name, request)),
    };
    match entries.iter().filter(applies).max_by_key(|entry| (entry.source, entry.index)) {
        Some(entry) if !suits(entry) => {
            Err(Unsuited { index: entry.index, kind: entry.config.kind(), request: request.into(), device })
        }
        winner => Ok(winner),
    }
}

/// Whether a name in a config's or a constraint's `requests` covers `request`: `gpu` covers `gpu/large` too.
pub fn reaches(name: &str, request: &str) -> bool {
    request.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl fmt::Display for BadEntries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(index, source, mistakes): &(usize, Source, Mistakes)| {
            let source = if *source == Source::Class { "device class" } else { "claim" };
            format!(
                "invalid config from the {source} (status.allocation.devices.config[{index}]): {mistakes}"
            )
        };
        f.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join("; "))
    }
}
