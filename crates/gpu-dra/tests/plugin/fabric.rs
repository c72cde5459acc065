//! On an NVSwitch system, CUDA can't start on a GPU until the GPU has registered with the fabric.

use gpu_sim::{Effect, Phase};
use serde_json::json;
use testkit::{Host, assert_has, link, wait_for, write};

use crate::{admin_claim, host_with};

fn set_phase(host: &Host, phase: Phase) {
    host.sim().update(|state| state.fabric.phase = phase).unwrap();
}

#[test]
fn gpus_are_unschedulable_with_an_event_until_the_fabric_is_ready() {
    let host = host_with("h100", 2);
    set_phase(&host, Phase::Starting);
    let ((_plugin, kubelet), claim) = (host.start(&[]), host.claim("a", &["gpu-0"]));
    host.wait_for_devices(&[]);
    host.wait_for_event("gpu-0 is unschedulable: it has not yet registered with the NVLink fabric");
    assert_has(kubelet.prepare(&claim).unwrap_err(), "error 802");
    kubelet.prepare(&admin_claim(&host, "admin", "gpu-0")).unwrap();

    set_phase(&host, Phase::Ready);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    kubelet.prepare(&claim).unwrap();

    host.sim().set_fabric_phase(1, Phase::Broken).unwrap();
    host.wait_for_devices(&["gpu-0"]);
    host.wait_for_event("gpu-1 is unschedulable: it failed to register with the NVLink fabric");
}

#[test]
fn after_a_reboot_a_claim_that_was_prepared_before_waits_for_the_fabric_too() {
    let host = host_with("h100", 1);
    let ((plugin, kubelet), claim) = (host.start(&[]), host.claim("a", &["gpu-0"]));
    kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().reboot().unwrap();
    set_phase(&host, Phase::Starting);
    let (_plugin, kubelet) = host.start(&[]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "error 802");
}

#[test]
fn a_gpu_that_could_be_on_a_fabric_and_does_not_say_is_unschedulable() {
    for (profile, devices) in [("h100", &["gpu-0"][..]), ("l4", &["gpu-0", "gpu-1"])] {
        let host = host_with(profile, 2);
        host.sim().fail("nvmlDeviceGetGpuFabricInfo", Effect::Unknown, Some(1)).unwrap();
        let _running = host.start(&[]);
        host.wait_for_devices(devices);
    }
}

#[test]
fn with_fabric_mode_1_a_gpu_that_waits_for_its_partition_is_schedulable() {
    const USUAL: &str = "root/usr/share/nvidia/nvswitch/fabricmanager.cfg";
    for (path, text, is_shared) in [
        (USUAL, "LOG_LEVEL=4\nFABRIC_MODE=1\n", true),
        (USUAL, "\u{feff} fabric_mode = 1 \r\n", true),
        (USUAL, "#FABRIC_MODE=1\nFABRIC_MODE_RESTART=1\nFABRIC_MODE=0\n", false),
        ("container/etc/own.cfg", "FABRIC_MODE=1", true),
    ] {
        let host = host_with("h100", 1);
        set_phase(&host, Phase::Starting);
        write(host.path(path), text);
        if path != USUAL {
            write(host.path("host/proc/9/comm"), "nv-fabricmanage\n");
            write(host.path("host/proc/9/cmdline"), "nv-fabricmanager\0-c\0/etc/own.cfg\0");
            link(host.path("host/proc/9/root"), host.path("container"));
        }
        let (_plugin, kubelet) = host.start(&[]);
        host.wait_for_devices(if is_shared { &["gpu-0"] } else { &[] });
        assert_eq!(kubelet.prepare(&host.claim("a", &["gpu-0"])).is_ok(), is_shared, "{text:?}");
    }
}

#[test]
fn a_node_in_a_hand_set_domain_is_labelled_while_its_fabric_is_not_ready() {
    let host = host_with("gb200", 1);
    set_phase(&host, Phase::Broken);
    host.label(json!({"nvidia.com/gpu.imex-domain": "rack.7"}));
    let _running = host.start(&[]);
    let label = || host.labels()["gpu.nvidia.com/fabric-not-ready"].clone();
    wait_for("the label", label, |now| now == "true");
    set_phase(&host, Phase::Ready);
    wait_for("the label to go", label, |now| now.is_null());
}

#[test]
fn a_fabric_manager_with_mode_1_may_start_after_the_plugin() {
    let host = host_with("h100", 1);
    set_phase(&host, Phase::Starting);
    let _running = host.start(&[]);
    host.wait_for_devices(&[]);
    write(host.path("host/usr/share/nvidia/nvswitch/fabricmanager.cfg"), "FABRIC_MODE=1");
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn a100s_with_nvswitches_are_schedulable_only_while_a_fabric_manager_runs() {
    let host = host_with("a100", 1);
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    write(host.path("root/proc/driver/nvidia-nvswitch/devices/0000:c4:00.0/information"), "");
    host.wait_for_devices(&[]);
    host.wait_for_event(
        "gpu-0 is unschedulable: the node has NVSwitches, but nv-fabricmanager is not running",
    );

    write(host.path("host/proc/9/comm"), "nv-fabricmanage\n");
    host.wait_for_devices(&["gpu-0"]);
    std::fs::remove_dir_all(host.path("host/proc/9")).unwrap();
    host.wait_for_devices(&[]);
}
