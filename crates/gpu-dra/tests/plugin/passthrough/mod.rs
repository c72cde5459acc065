//! GPUs that are passed through with VFIO, and Fabric Manager's partitions.

mod binding;
mod conflicts;
mod fabric_partitions;
mod faults;
mod publishing;
mod takeover;

use gpu_sim::Iommu;
use serde_json::{Value, json};
use testkit::{Claim, Host, wait_for};

use crate::host_with;

pub const VFIO: &str = "--feature-gates=PassthroughSupport=true";

pub fn host_with_iommu(profile: &str, gpus: u32) -> Host {
    let host = host_with(profile, gpus);
    host.sim().set_iommu(Iommu::Iommufd).unwrap();
    host
}

/// The driver of each function of a GPU, with its override in brackets.
pub fn drivers(host: &Host, gpu: usize) -> String {
    let functions = host.sim().state().unwrap().gpus.swap_remove(gpu).pci.functions;
    let describe = |function: gpu_sim::model::pci::Function| {
        let only = function.driver_override.map(|name| format!("[{name}]")).unwrap_or_default();
        function.driver.unwrap_or("none".into()) + &only
    };
    Vec::from_iter(functions.into_iter().map(describe)).join(" ")
}

fn claim_with_iommu(host: &Host, name: &str, device: &str, iommu: Value) -> Claim {
    let parameters =
        json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig", "iommu": iommu});
    let config =
        json!({"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}});
    host.claim_with(name, json!({"results": [testkit::result("gpu", device)], "config": [config]}))
}

/// Waits until exactly these devices are published, in any order.
#[track_caller]
fn wait_for_names(host: &Host, names: &str) -> Vec<Value> {
    let sorted = |devices: &Vec<Value>| {
        let mut names = Vec::from_iter(devices.iter().map(|device| device["name"].as_str().unwrap()));
        names.sort_unstable();
        names.join(" ")
    };
    wait_for(
        names,
        || host.devices().map(|all| (sorted(&all), all)),
        |found| found.as_ref().is_some_and(|own| own.0 == names),
    )
    .unwrap()
    .1
}

fn named<'a>(devices: &'a [Value], name: &str) -> &'a Value {
    devices.iter().find(|device| device["name"] == name).unwrap()
}

fn paths(edits: &Value) -> Vec<&str> {
    crate::each(&edits["deviceNodes"], "path")
}

/// Adds a process that has one of the node's device nodes open.
fn open_node(host: &Host, program: &str, node: &str) -> testkit::Pod {
    let pod = host.start_named_process("tools", "holder", program);
    testkit::link(pod.process.join("fd/3"), host.path("root/dev").join(node));
    pod
}

/// Waits until nothing is left of any claim.
#[track_caller]
fn wait_for_the_release(host: &Host) {
    wait_for(
        "the release",
        || [host.claim_files(), testkit::names_in(host.state("vfio"))].concat(),
        Vec::is_empty,
    );
}
