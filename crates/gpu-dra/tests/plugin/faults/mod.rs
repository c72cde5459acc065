//! The faults that heal by themselves.

mod abandoned;
mod damage;
mod earlier_release;
mod health;
mod maintenance;
mod missed;
mod rollouts;
mod takeover;
mod unhealthy_starts;
mod unknown_holders;
mod upgrades;

use serde_json::{Value, json};
use testkit::{Host, wait_for};

use crate::METRICS;

pub fn ask_for_long_time_slices(host: &Host, claim: &testkit::Claim) {
    let sharing = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}});
    let parameters =
        json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
    let config =
        json!([{"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]);
    host.edit_claim(claim, |claim| claim["status"]["allocation"]["devices"]["config"] = config);
}

/// Waits until exactly these taints are published, each as `gpu-0 xid=79`.
#[track_caller]
pub fn wait_for_taints(host: &Host, expected: &[&str]) {
    wait_for(
        &format!("the taints {expected:?}"),
        || host.devices().map(|d| taints(&d)),
        |now| now.as_ref().is_some_and(|now| now == expected),
    );
}

fn taints(devices: &[Value]) -> Vec<String> {
    let of_device = |device: &Value| {
        let described = |taint: &Value| {
            assert_eq!(taint["effect"], "NoSchedule");
            let key = taint["key"].as_str().unwrap().strip_prefix("gpu.nvidia.com/").unwrap();
            let value = taint["value"].as_str().map(|value| format!("={value}")).unwrap_or_default();
            format!("{} {key}{value}", device["name"].as_str().unwrap())
        };
        device["taints"].as_array().into_iter().flatten().map(described).collect::<Vec<_>>()
    };
    devices.iter().flat_map(of_device).collect()
}
