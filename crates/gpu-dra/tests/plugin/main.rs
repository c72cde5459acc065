//! The plugin binary on a simulated node, with stand-ins for the API server and the kubelet.

#![allow(clippy::unwrap_used)]

mod bad_claims;
mod cdi_off;
mod claim_status;
mod commands;
mod device_metadata;
mod device_plugins;
mod discovery;
mod domains;
mod driver_changes;
mod endurance;
mod enforcement;
mod fabric;
mod faults;
mod hand_over;
mod imex;
mod interruptions;
mod lifecycle;
mod metrics;
mod mig;
mod passthrough;
mod power;
mod prepare;
mod recordings;
mod repair;
mod sharing;
mod slices;
mod slow_gpus;
mod specs;
mod withheld;

use gpu_sim::Hardware;
use serde_json::Value;
use testkit::Host;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-dra");
const METRICS: &str = "--http-endpoint=127.0.0.1:0";
const TENANT_LABELS: &str = "--anonymous-tenant-labels";

fn host_with(profile: &str, gpus: u32) -> Host {
    let host = Host::bare(PROGRAM);
    host.install(&Hardware::new(profile, gpus).unwrap());
    host
}

/// A claim with admin access to one device.
fn admin_claim(host: &Host, name: &str, device: &str) -> testkit::Claim {
    let mut result = testkit::result("gpu", device);
    result["adminAccess"] = true.into();
    host.claim_with(name, serde_json::json!({"results": [result]}))
}

/// Gives a pod's process a compute context with this much memory.
fn run_on_gpu(host: &Host, gpu: usize, instance: Option<u32>, pod: &testkit::Pod, memory_mib: u32) {
    host.sim().run(gpu, gpu_sim::Process { pid: pod.pid(), memory_mib, utilization: 25, instance }).unwrap();
}

/// One field of each element of a list.
fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().filter_map(|element| element[field].as_str()).collect()
}

/// An empty list to compare with.
const NOTHING: [&str; 0] = [];
