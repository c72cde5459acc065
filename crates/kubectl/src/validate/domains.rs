//! Checks ComputeDomains, and the configs of claims for them.

use api::cluster::DriverName;
use api::{API_VERSION, ChannelConfig, Mistake, closest};

use super::check::{Check, Field};

pub const KIND: &str = "ComputeDomain";
const DRIVER: &str = DriverName::COMPUTE_DOMAIN.0;
const MODES: [&str; 2] = ["Single", "All"];

pub fn check_domain(check: &mut Check, domain: &Field) {
    let [version, kind, spec] = check.fields(domain, ["apiVersion", "kind", "spec"]);
    for (field, right) in [(version, API_VERSION), (kind, KIND)] {
        if field.value != right {
            check.error(field.expected(right));
        }
    }
    let [nodes, channel] = check.fields(&spec, ["numNodes", "channel"]);
    if !nodes.value.is_null() && !nodes.value.is_u64() {
        check.error(nodes.expected("a whole number, 0 or more"));
    }
    let [template, mode] = check.fields(&channel, ["resourceClaimTemplate", "allocationMode"]);
    let [name] = check.fields(&template, ["name"]);
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    if check.name(&name).is_some_and(|name| !name.chars().all(is_plain)) {
        check.error(name.expected("a name of lower-case letters, digits, dashes and dots"));
    }
    if mode.value == "All" {
        warn_of_all(check, &mode);
    } else if !mode.value.is_null() && mode.value != "Single" {
        check.error(
            mode.expected("Single or All")
                .suggesting(mode.value.as_str().and_then(|text| closest(text, MODES))),
        );
    }
}

/// Checks an opaque config, and returns false if it has nothing to do with ComputeDomains.
pub fn check_opaque(check: &mut Check, driver: &Field, parameters: &Field) -> bool {
    if driver.value != DRIVER {
        if parameters.value["kind"] != ChannelConfig::KIND {
            return false;
        }
        check.error(driver.expected(&format!("{DRIVER} for a {}", ChannelConfig::KIND)));
    }
    check_config(check, parameters);
    true
}

pub fn check_config(check: &mut Check, node: &Field) {
    match ChannelConfig::decode(node.value) {
        Ok(config) if config.wants_all => warn_of_all(check, &node.get("allocationMode")),
        Ok(_) => {}
        Err(mistakes) => {
            mistakes
                .0
                .into_iter()
                .for_each(|own| check.error(Mistake { path: node.path.join(&own.path), ..own }));
        }
    }
}

fn warn_of_all(check: &mut Check, mode: &Field) {
    check.warning(mode.mistake(
        "is All, which works only in the namespaces of the Helm value resources.computeDomains.allChannelsNamespaces",
    ));
}
