//! Plays the controller's part for a node's ComputeDomain plugin.

use serde_json::{Value, json};

use crate::names::NODE;
use crate::wait::wait_for;
use crate::{Claim, Host, Plugin};

const CONFIG_MAPS: &str = "/api/v1/namespaces/gpu-dra/configmaps";
/// The driver's name.
pub const DRIVER: &str = "compute-domain.nvidia.com";

/// Starts the plugin, without waiting for anything.
pub fn launch(host: &Host, flags: &[&str]) -> Plugin {
    Plugin::launch(
        host.command().arg("compute-domain-plugin").args(flags),
        &host.path(""),
        &host.path("registry"),
    )
}

/// Starts the plugin and registers it, in a cluster that no other driver serves.
pub fn start(host: &Host, flags: &[&str]) -> (Plugin, crate::Kubelet) {
    allow(host);
    let mut plugin = launch(host, flags);
    plugin.wait_for_socket();
    let kubelet = plugin.register();
    (plugin, kubelet)
}

/// Says that no other driver serves the cluster.
pub fn allow(host: &Host) {
    put(host, "imex-serving", &json!({"domains": true}));
}

/// Creates or replaces one of the controller's ConfigMaps.
pub fn put(host: &Host, name: &str, state: &Value) {
    host.api.put(
        CONFIG_MAPS,
        json!({"metadata": {"name": name, "uid": name}, "data": {"state.json": state.to_string()}}),
    );
}

/// Gives a channel to the domain of the namespace `default` that has this UID. `more` overrides fields of the owner.
pub fn assign(host: &Host, channel: u32, domain: &str, more: Value) {
    let mut owner = json!({"uid": domain, "namespace": "default", "name": domain});
    owner.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    put(host, &format!("imex-channel-{channel}"), &json!({"channel": channel, "owner": owner, "since": 0}));
}

/// An allocated claim whose config has these fields.
pub fn claim(host: &Host, name: &str, mut parameters: Value) -> Claim {
    parameters["apiVersion"] = "resource.nvidia.com/v1beta1".into();
    parameters["kind"] = "ComputeDomainChannelConfig".into();
    let result = json!({"request": "channel", "driver": DRIVER, "pool": NODE, "device": "channel-0"});
    let config = json!({"source": "FromClaim", "opaque": {"driver": DRIVER, "parameters": parameters}});
    host.claim_with(name, json!({"results": [result], "config": [config]}))
}

/// Waits until the node's report to the controller is as wanted.
#[track_caller]
pub fn wait_for_report(host: &Host, wanted: impl Fn(&Value) -> bool) -> Value {
    let report =
        || serde_json::from_str(host.node()["metadata"]["annotations"]["gpu.nvidia.com/imex"].as_str()?).ok();
    wait_for("the node's report", report, |report| report.as_ref().is_some_and(&wanted)).unwrap()
}

/// Waits until the node reports no problem.
#[track_caller]
pub fn wait_until_ready(host: &Host) -> Value {
    wait_for_report(host, |report| report["problem"].is_null())
}

/// Waits until the node reports a problem with this text.
#[track_caller]
pub fn wait_for_problem(host: &Host, text: &str) -> Value {
    wait_for_report(host, |report| report["problem"].as_str().is_some_and(|problem| problem.contains(text)))
}
