mod counters;
mod existing;
mod faults;
mod layouts;
mod on_demand;

use serde_json::Value;
use testkit::{Host, wait_for};

pub const ON_DEMAND: &str = "--feature-gates=DynamicMIG=true";

/// The name of an H100's smallest partition on its first GPU.
pub fn small(start: u32) -> String {
    format!("gpu-0-mig-1g10gb-19-{start}")
}

fn names(devices: &[Value]) -> Vec<&str> {
    devices.iter().map(|device| device["name"].as_str().unwrap()).collect()
}

/// Waits until a whole pool with this many devices is published, and returns them.
#[track_caller]
pub fn wait_for_count(host: &Host, count: usize) -> Vec<Value> {
    let pool = || {
        let slices = host.api.slices();
        let is_whole = |slice: &Value| {
            slice["spec"]["pool"] == slices[0]["spec"]["pool"]
                && slice["spec"]["pool"]["resourceSliceCount"] == slices.len()
        };
        host.devices().filter(|_| slices.iter().all(is_whole))
    };
    wait_for(&format!("{count} devices"), pool, |devices| devices.as_ref().map(Vec::len) == Some(count))
        .unwrap()
}

pub fn mig_mode(host: &Host, gpu: usize) -> (bool, bool) {
    let mig = &host.sim().state().unwrap().gpus[gpu].mig;
    (mig.enabled, mig.pending)
}

pub fn partitions(host: &Host, gpu: usize) -> Vec<String> {
    host.sim().partitions(gpu).unwrap()
}

/// The UUID of a GPU's first partition.
pub fn first_uuid(host: &Host, gpu: usize) -> String {
    let gpu = host.sim().state().unwrap().gpus.remove(gpu);
    let (instance, compute) = gpu.mig.devices().next().unwrap();
    gpu_sim::model::mig::uuid(&gpu.uuid, instance, compute)
}

/// The device nodes in these edits other than the control nodes, each with its numbers.
pub fn own_nodes(edits: &Value) -> Vec<String> {
    let nodes = edits["deviceNodes"].as_array().unwrap().iter();
    let mut all: Vec<_> = nodes
        .map(|n| {
            format!("{} {}:{}", n["path"].as_str().unwrap(), n["major"], n["minor"].as_u64().unwrap_or(0))
        })
        .collect();
    all.retain(|node| !["ctl", "uvm", "modeset"].iter().any(|control| node.contains(control)));
    all.sort();
    all
}
