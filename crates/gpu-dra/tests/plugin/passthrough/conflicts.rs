//! A VFIO claim whose GPU is being reset, or is handed out by a device plugin.

use std::time::Duration;

use gpu_sim::Effect;
use gpu_sim::model::reset::CALL;
use testkit::{Host, Kubelet, Plugin, assert_has};

use super::{VFIO, drivers, host_with_iommu, wait_for_names};
use crate::NOTHING;
use crate::device_plugins::device_plugin;
use crate::repair::ask_for_reset;

/// The reset of the node's GPU stays under way until the simulator is repaired.
fn start_with_an_unfinished_reset() -> (Host, Plugin, Kubelet) {
    let host = host_with_iommu("h100", 1);
    let (plugin, kubelet) = host.start(&[VFIO]);
    wait_for_names(&host, "gpu-0 gpu-vfio-0");
    host.sim().fail(CALL, Effect::Unknown, None).and_then(|()| host.sim().remap(0, false)).unwrap();
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("gpu-0 fails its checks");
    (host, plugin, kubelet)
}

#[test]
fn a_claim_that_waits_for_a_reset_does_not_keep_it_from_ending() {
    let (host, _plugin, kubelet) = start_with_an_unfinished_reset();
    let claim = host.claim("vm", &["gpu-vfio-0"]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "its GPU is being reset");
    assert_eq!(host.claim_files(), NOTHING);
    host.sim().repair().unwrap();
    wait_for_names(&host, "gpu-0 gpu-vfio-0");
    kubelet.prepare(&claim).unwrap();
}

#[test]
fn a_claim_that_comes_while_nvml_does_not_start_does_not_keep_a_reset_from_ending() {
    let (host, plugin, _) = start_with_an_unfinished_reset();
    drop(plugin);
    host.sim().fail("nvmlInit", Effect::Unknown, None).unwrap();
    let ((_plugin, kubelet), claim) = (host.start(&[VFIO]), host.claim("vm", &["gpu-vfio-0"]));
    let refusal = kubelet.prepare(&claim).unwrap_err();
    assert_eq!(host.claim_files(), NOTHING);
    assert_has(refusal, "its GPU is being reset");
    host.sim().repair().unwrap();
    wait_for_names(&host, "gpu-0 gpu-vfio-0");
    kubelet.prepare(&claim).unwrap();
}

#[test]
fn an_interrupted_prepare_does_not_take_a_gpu_that_a_device_plugin_has_since_begun_to_hand_out() {
    let host = host_with_iommu("l4", 2);
    let claims = [0, 1].map(|gpu| host.claim(&format!("vm{gpu}"), &[&format!("gpu-vfio-{gpu}")]));
    for claim in &claims {
        let (_plugin, kubelet) = host.start(&[VFIO]);
        host.kill_after_writes(1);
        assert!(kubelet.prepare_all(std::slice::from_ref(claim), Duration::from_secs(60)).is_none());
    }
    let (_socket, [contested, other]) = (device_plugin(&host, "pod"), &claims);
    let (_plugin, kubelet) = host.start(&[VFIO]);
    assert_has(kubelet.prepare(contested).unwrap_err(), "the device plugin at nvidia-gpu.sock hands it out");
    kubelet.prepare(other).unwrap();
    kubelet.unprepare(contested).unwrap();
    assert_eq!([0, 1].map(|gpu| drivers(&host, gpu)), ["nvidia", "vfio-pci[vfio-pci]"]);
}
