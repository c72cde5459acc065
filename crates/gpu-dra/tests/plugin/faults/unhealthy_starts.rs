//! The health checks of a new claim also apply whenever a container could start.

use serde_json::{Value, json};
use testkit::{Availability, Device, Host, assert_has, result, wait_for, wait_until};

use super::wait_for_taints;
use crate::host_with;
use crate::sharing::{MPS, MpsPod, claim, mps};

/// The message with which the hook would refuse to start a container, if any.
fn refusal(host: &Host, devices: &[Device]) -> Option<String> {
    let edits = host.edits(devices).unwrap();
    let is_refusal = |hook: &&Value| hook["args"][1] == "refuse";
    edits["hooks"].as_array()?.iter().find(is_refusal).map(|hook| hook["args"][2].to_string())
}

#[test]
fn a_retried_prepare_is_refused_on_a_gpu_that_has_become_unhealthy() {
    let host = host_with("h100", 1);
    let (_mps, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
    let claim = claim(&host, "a", "gpu-0", mps("GpuConfig", json!({})));
    host.sim().refuse_mps("not today").unwrap();
    kubelet.prepare(&claim).unwrap_err();
    host.sim().repair().and_then(|()| host.sim().xid(0, 79)).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=79"]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "gpu-0 has become unhealthy: XID 79");
}

#[test]
fn the_first_prepare_after_a_reboot_is_refused_on_a_gpu_whose_remap_has_failed() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().remap(0, true).and_then(|()| host.sim().reboot()).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "gpu-0 has become unhealthy: XID 64");
}

#[test]
fn no_container_starts_on_an_unhealthy_device_and_the_claim_keeps_it() {
    let host = host_with("h100", 3);
    let (_plugin, kubelet) = host.start(&["--kube-api-timeout=1"]);
    let mut tolerating = result("gpu", "gpu-2");
    tolerating["tolerations"] = json!([{"operator": "Exists"}]);
    let claims =
        [host.claim("a", &["gpu-0", "gpu-1"]), host.claim_with("b", json!({"results": [tolerating]}))];
    let _pod = host.run_pod(&claims[0]);
    let [devices, diagnosis] = claims.each_ref().map(|claim| kubelet.prepare(claim).unwrap());
    let before = host.edits(&devices);

    host.sim().xid(2, 48).and_then(|()| host.sim().xid(1, 48)).unwrap();
    let reason = wait_for("the refusal", || refusal(&host, &devices), Option::is_some);
    assert_has(reason.unwrap(), "gpu-1 has become unhealthy: XID 48");
    assert_eq!([refusal(&host, &devices[..1]), refusal(&host, &diagnosis)], [None, None]);
    host.api.set(Availability::Down);
    assert_has(kubelet.prepare(&claims[0]).unwrap_err(), "gpu-1 has become unhealthy");
    assert_eq!(kubelet.prepare(&claims[1]).unwrap(), diagnosis);

    host.api.set(Availability::Up);
    host.sim().repair().unwrap();
    host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-1"}));
    wait_until("the earlier spec", || host.edits(&devices) == before);
}

#[test]
fn no_container_starts_on_a_gpu_that_a_device_plugin_has_taken_since_the_prepare() {
    let host = host_with("l4", 1);
    let (plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    let (_pod, devices) = (host.run_pod(&claim), kubelet.prepare(&claim).unwrap());
    let _device_plugin = crate::device_plugins::device_plugin(&host, "ended");
    let reason = wait_for("the refusal", || refusal(&host, &devices), Option::is_some);
    assert_has(reason.unwrap(), "the device plugin at nvidia-gpu.sock hands it out");

    plugin.terminate();
    host.api.wipe_slices();
    host.sim().fail("nvmlInit", gpu_sim::Effect::Unknown, None).unwrap();
    let _running = host.start(&[]);
    host.wait_for_devices(&[]);
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(refusal(&host, &devices).is_some());
}
