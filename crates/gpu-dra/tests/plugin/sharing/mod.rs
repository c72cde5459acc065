//! Time-slicing, MPS, shares and placement.

mod configs;
mod daemon;
mod limits;
mod mps;
mod mps_faults;
mod placement;
mod restoring;
mod shares;
mod shares_under_mps;

pub use daemon::MpsPod;
use gpu_sim::Settings;
use serde_json::{Value, json};
use testkit::{Claim, Host, Kubelet, names_in, result};

use crate::NOTHING;

pub const MPS: &str = "--feature-gates=MPSSupport=true";
const MPS_ON_DEMAND: &str = "--feature-gates=MPSSupport=true,DynamicMIG=true";

/// The time slice and the compute mode of a new GPU.
const UNTOUCHED: (&str, &str) = ("Default", "Default");
const EXCLUSIVE: (&str, &str) = ("Default", "Exclusive_Process");

/// An entry of the allocation's configs, from the claim and for all of its requests.
fn config(kind: &str, sharing: Value) -> Value {
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing});
    json!({"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}})
}

pub fn time_slicing(interval: &str) -> Value {
    config("GpuConfig", json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}))
}

pub fn mps(kind: &str, settings: Value) -> Value {
    config(kind, json!({"strategy": "MPS", "mpsConfig": settings}))
}

fn with(mut object: Value, field: &str, value: Value) -> Value {
    object[field] = value;
    object
}

pub fn claim(host: &Host, name: &str, device: &str, config: Value) -> Claim {
    host.claim_with(name, json!({"results": [result("gpu", device)], "config": [config]}))
}

/// An allocation result for part of a device.
fn share(id: &str, device: &str, consumed: Value) -> Value {
    with(with(result("gpu", device), "shareID", id.into()), "consumedCapacity", consumed)
}

/// A claim for a share, in a namespace that has its name too.
pub fn share_claim(host: &Host, name: &str, device: &str, consumed: Value, configs: &[Value]) -> Claim {
    share_claim_in(host, name, name, device, consumed, configs)
}

pub fn share_claim_in(
    host: &Host,
    namespace: &str,
    name: &str,
    device: &str,
    consumed: Value,
    configs: &[Value],
) -> Claim {
    let claim = Claim { namespace: namespace.into(), name: name.into(), uid: format!("uid-{name}") };
    let devices = json!({"results": [share(name, device, consumed)], "config": configs});
    let metadata = json!({"name": name, "namespace": namespace, "uid": claim.uid});
    host.api.put(
        &format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"),
        json!({"metadata": metadata, "spec": {}, "status": {"allocation": {"devices": devices}}}),
    );
    claim
}

/// A GPU's time slice and compute mode.
pub fn settings(host: &Host, gpu: usize) -> (&'static str, &'static str) {
    use gpu_sim::model::sharing::{COMPUTE_MODES, TIME_SLICES};
    let Settings { time_slice, compute_mode } = host.sim().settings(gpu).unwrap();
    (TIME_SLICES[time_slice as usize], COMPUTE_MODES[compute_mode as usize])
}

/// Unprepares the claims, after which nothing is left of them and each GPU has the settings `before`.
#[track_caller]
fn finish(host: &Host, kubelet: &Kubelet, claims: &[&Claim], before: &[(&str, &str)]) {
    claims.iter().for_each(|claim| kubelet.unprepare(claim).unwrap());
    assert_restored(host, before);
}

#[track_caller]
fn assert_restored(host: &Host, before: &[(&str, &str)]) {
    let gpus = 0..host.sim().state().unwrap().gpus.len();
    assert_eq!(Vec::from_iter(gpus.map(|gpu| settings(host, gpu))), before);
    assert_eq!(host.claim_files(), NOTHING);
    for directory in ["settings", "mps-daemons/wishes", "mps-daemons/run"] {
        assert_eq!(names_in(host.state(directory)), NOTHING, "{directory}");
    }
}
