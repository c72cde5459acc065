//! The objects that the controller makes for users, with the Go driver's names, labels and finalizer.

use api::ChannelConfig;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use model::DriverName;
use model::domains::ComputeDomain;
use model::domains::names::{CHANNEL_CLASS, DOMAIN_KEY, STATE_LABEL, TARGET_LABEL};
use serde_json::{Value, json};

const DRIVER: DriverName = DriverName::COMPUTE_DOMAIN;

/// The controller makes the class, and not the chart, because the Go driver's release may own it for now.
pub fn class() -> Value {
    let attributes = format!("device.attributes['{DRIVER}']");
    let expression =
        format!("device.driver == '{DRIVER}' && {attributes}.type == 'channel' && {attributes}.id == 0");
    json!({"metadata": {"name": CHANNEL_CLASS, "labels": {STATE_LABEL: "class"}}, "spec": {"selectors": [{"cel": {"expression": expression}}]}})
}

pub fn template(domain: &ComputeDomain, name: &str) -> Value {
    let uid = domain.uid().unwrap_or_default();
    let config = ChannelConfig { domain: uid.clone(), wants_all: domain.wants_all_channels() };
    json!({
        "metadata": {"name": name, "finalizers": [DOMAIN_KEY], "labels": {DOMAIN_KEY: uid, TARGET_LABEL: "Workload"}},
        "spec": {"spec": {"devices": {
            "requests": [{"name": "channel", "exactly": {"deviceClassName": CHANNEL_CLASS}}],
            "config": [{"requests": ["channel"], "opaque": {"driver": DRIVER.0, "parameters": config.encode()}}],
        }}},
    })
}

pub fn label<'a>(object: &'a ObjectMeta, key: &str) -> &'a str {
    object.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str)
}

pub fn has_finalizer(object: &ObjectMeta) -> bool {
    object.finalizers.iter().flatten().any(|finalizer| finalizer == DOMAIN_KEY)
}

/// A merge patch that adds or removes the finalizer. It replaces the whole list, so it is for one version only.
pub fn finalizer_patch(object: &ObjectMeta, is_wanted: bool) -> Value {
    let others =
        object.finalizers.iter().flatten().map(String::as_str).filter(|finalizer| *finalizer != DOMAIN_KEY);
    let finalizers = Vec::from_iter(others.chain(is_wanted.then_some(DOMAIN_KEY)));
    json!({"metadata": {"resourceVersion": object.resource_version, "finalizers": finalizers}})
}
