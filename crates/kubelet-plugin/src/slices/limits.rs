//! The API's rules for slices, checked before any slice is written.
//!
//! One violation makes the API server reject the whole slice, or the scheduler ignore the whole pool.

use std::collections::HashSet;

use k8s_openapi::api::resource::v1::{CounterSet, Device, DeviceAttribute, ResourceSliceSpec};

use super::layout::{Layout, MAX_COUNTER_SETS, MAX_DEVICES, MAX_DEVICES_WITH_COUNTERS_OR_TAINTS};

/// The limit on a device's attributes and capacities, and on a set's counters.
const MAX_ENTRIES: usize = 32;

fn at_most(limit: usize, count: usize, what: &str) -> Result<(), String> {
    if count <= limit { Ok(()) } else { Err(format!("{count} {what} are over the limit of {limit}")) }
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

/// Describes the first violation, for [`PublishError::InvalidPool`](super::error::PublishError::InvalidPool).
pub(super) fn check(slices: &[(String, ResourceSliceSpec)], layout: Layout) -> Result<(), String> {
    let all_sets: Vec<_> =
        slices.iter().flat_map(|(_, spec)| spec.shared_counters.iter().flatten()).collect();
    let (mut set_names, mut device_names) = (HashSet::new(), HashSet::new());
    for (name, spec) in slices {
        let (sets, devices): (Vec<_>, Vec<_>) =
            (spec.shared_counters.iter().flatten().collect(), spec.devices.iter().flatten().collect());
        check_counts(&sets, &devices, layout).map_err(|problem| format!("slice {name}: {problem}"))?;
        for set in &sets {
            let mut names = std::iter::once(&set.name).chain(set.counters.keys());
            let is_valid = set_names.insert(&set.name)
                && names.all(|name| is_dns_label(name))
                && set.counters.len() <= MAX_ENTRIES;
            require(is_valid, || {
                format!("counter set {:?} is a duplicate, too large or badly named", set.name)
            })?;
        }
        for device in devices {
            let usable_sets = if layout == Layout::CountersApart { &all_sets } else { &sets };
            require(device_names.insert(&device.name), || "its name is a duplicate".into())
                .and_then(|()| check_device(device))
                .and_then(|()| check_consumption(device, usable_sets, layout))
                .map_err(|problem| format!("device {:?}: {problem}", device.name))?;
        }
    }
    Ok(())
}

fn check_counts(sets: &[&CounterSet], devices: &[&Device], layout: Layout) -> Result<(), String> {
    at_most(MAX_DEVICES, devices.len(), "devices")?;
    if layout != Layout::CountersApart {
        at_most(MAX_ENTRIES, sets.iter().map(|set| set.counters.len()).sum(), "counters")?;
        return at_most(1024, devices.iter().map(|device| consumed(device)).sum(), "consumed counters");
    }
    require(sets.is_empty() || devices.is_empty(), || "it has both counters and devices".into())?;
    at_most(MAX_COUNTER_SETS, sets.len(), "counter sets")?;
    let has_counters_or_taints =
        devices.iter().any(|device| device.consumes_counters.is_some() || device.taints.is_some());
    at_most(
        MAX_DEVICES_WITH_COUNTERS_OR_TAINTS,
        if has_counters_or_taints { devices.len() } else { 0 },
        "devices with counters or taints",
    )
}

fn check_device(device: &Device) -> Result<(), String> {
    require(is_dns_label(&device.name), || "its name is not a DNS label".into())?;
    let attributes = || device.attributes.iter().flatten();
    let names: Vec<_> =
        attributes().map(|(name, _)| name).chain(device.capacity.iter().flat_map(|c| c.keys())).collect();
    at_most(MAX_ENTRIES, names.len(), "attributes and capacities")?;
    names.iter().try_for_each(|name| {
        require(is_attribute_name(name), || format!("{name:?} is not an attribute's name"))
    })?;
    attributes().try_for_each(|(name, value)| {
        require(is_attribute_value(value), || format!("{name} has a bad value"))
    })
}

fn check_consumption(device: &Device, sets: &[&CounterSet], layout: Layout) -> Result<(), String> {
    let uses = device.consumes_counters.as_deref().unwrap_or_default();
    if layout == Layout::CountersApart {
        at_most(2, uses.len(), "counter sets")?;
    } else {
        at_most(MAX_ENTRIES, consumed(device), "consumed counters")?;
    }
    uses.iter().try_for_each(|used| {
        let set = sets.iter().find(|set| set.name == used.counter_set);
        let resolves =
            set.is_some_and(|set| used.counters.keys().all(|name| set.counters.contains_key(name)));
        require(resolves, || format!("it consumes counters that {:?} does not define", used.counter_set))
    })
}

fn consumed(device: &Device) -> usize {
    device.consumes_counters.iter().flatten().map(|used| used.counters.len()).sum()
}

/// Whether the name has 1 to 63 lower-case letters, digits and inner dashes.
pub fn is_dns_label(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 63
        && name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|c| is_plain(c) || c == '-')
}

fn is_attribute_name(name: &str) -> bool {
    let (domain, identifier) = name.split_once('/').unwrap_or(("own", name));
    let is_identifier = identifier.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && identifier.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    domain.len() <= 63 && domain.split('.').all(is_dns_label) && identifier.len() <= 32 && is_identifier
}

fn is_attribute_value(value: &DeviceAttribute) -> bool {
    let is_number = |part: &str| part.parse::<u64>().is_ok_and(|number| number.to_string() == part);
    let is_semver = |version: &String| {
        version.split(['-', '+']).take(1).flat_map(|core| core.split('.')).map(is_number).eq([true; 3])
    };
    let kinds = [value.bool.is_some(), value.int.is_some(), value.string.is_some(), value.version.is_some()];
    kinds.into_iter().filter(|is_set| *is_set).count() == 1
        && value.string.iter().chain(&value.version).all(|text| text.len() <= 64)
        && value.version.iter().all(is_semver)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdicts(specs: Value) -> [bool; 2] {
        let slices: Vec<(String, _)> =
            serde_json::from_value::<Vec<_>>(specs).unwrap().into_iter().map(|s| ("s".into(), s)).collect();
        [Layout::CountersWithDevices, Layout::CountersApart].map(|layout| check(&slices, layout).is_ok())
    }

    fn counters(count: usize) -> Value {
        (0..count).map(|n| (format!("c{n}"), json!({"value": "1"}))).collect()
    }

    fn consumers(count: usize, each: usize) -> Value {
        (0..count).map(|n| json!({"name": format!("d{n}"), "consumesCounters": [{"counterSet": "a", "counters": counters(each)}]})).collect()
    }

    #[test]
    fn each_layout_has_its_own_limits() {
        let set = |name: &str, size| json!({"name": name, "counters": counters(size)});
        let together = |size, devices| json!([{"sharedCounters": [set("a", size)], "devices": devices}]);
        let apart = |size, devices| json!([{"sharedCounters": [set("a", size)]}, {"devices": devices}]);
        for (specs, expected) in [
            (together(32, consumers(32, 32)), [true, false]),
            (together(32, consumers(33, 32)), [false, false]),
            (apart(32, consumers(64, 32)), [false, true]),
            (apart(32, consumers(65, 1)), [false, false]),
            (apart(1, consumers(1, 2)), [false, false]),
            (apart(33, json!([])), [false, false]),
            (json!([{"sharedCounters": [set("a", 17), set("b", 16)]}]), [false, true]),
            (
                json!([{"sharedCounters": (0..9).map(|n| set(&format!("s{n}"), 1)).collect::<Value>()}]),
                [true, false],
            ),
        ] {
            assert_eq!(verdicts(specs.clone()), expected, "{specs}");
        }
    }

    #[test]
    fn names_and_values_are_checked_in_both() {
        let with = |name: &str, value: Value| json!([{"name": "d", "attributes": {name: value}}]);
        assert_eq!(
            verdicts(json!([{"devices": with("example.com/a_1", json!({"version": "1.0.0-rc.1"}))}])),
            [true; 2]
        );
        for devices in [
            json!([{"name": "1g.5gb"}]),
            json!([{"name": "d"}, {"name": "d"}]),
            json!([{"name": "d", "capacity": counters(33)}]),
            with("a-b", json!({"int": 1})),
            with("a", json!({})),
            with("a", json!({"version": "570.86.09"})),
            with("a", json!({"string": "x".repeat(65)})),
        ] {
            assert_eq!(verdicts(json!([{"devices": devices}])), [false; 2], "{devices}");
        }
    }
}
