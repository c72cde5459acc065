//! Each reason not to reset a GPU.

use std::fs::File;

use gpu_sim::model::profile::VGPU_GUEST;
use gpu_sim::model::reset::CALL;
use gpu_sim::{Effect, Profile};
use serde_json::json;
use testkit::{Host, link, wait_until, write};

use super::{REBOOT, REPLACEMENT, RESET, ask_for_reset, resets, wait_for_condition};
use crate::faults::wait_for_taints;
use crate::host_with;
use crate::mig::wait_for_count;

fn start(profile: &str, gpus: u32, flags: &[&str]) -> (Host, testkit::Plugin, testkit::Kubelet) {
    let host = host_with(profile, gpus);
    let (plugin, kubelet) = host.start(&[&[RESET], flags].concat());
    wait_for_count(&host, gpus as usize);
    (host, plugin, kubelet)
}

#[test]
fn a_gpu_that_a_claim_holds_keeps_its_taint_and_waits() {
    let (host, _plugin, kubelet) = start("h100", 1, &[]);
    let claim = host.claim("a", &["gpu-0"]);
    kubelet.prepare(&claim).unwrap();
    host.sim().xid(0, 119).unwrap();
    host.wait_for_event("gpu-0 is not yet reset: claim default/a (UID uid-a) holds it");
    wait_for_taints(&host, &["gpu-0 xid=119"]);
    assert_eq!((resets(&host), &host.node()["metadata"]["annotations"]), (vec![0], &json!({})));
    kubelet.unprepare(&claim).unwrap();
    host.wait_for_event("gpu-0 has recovered");
}

#[test]
fn a_gpu_whose_holders_are_unknown_is_not_reset() {
    let (host, _plugin, kubelet) = start("h100", 1, &[]);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    write(host.state("claims/uid-a.json"), r#"{"version": 99}"#);
    host.sim().xid(0, 119).unwrap();
    host.wait_for_event(&format!("cannot plan the repair of {}: the claim with UID uid-a", host.uuid(0)));
    assert_eq!(resets(&host), [0]);
}

#[test]
fn a_process_that_has_the_gpu_open_is_named_and_nothing_changes() {
    let (host, _plugin, _) = start("h100", 2, &[]);
    host.sim().update_gpu(0, |gpu| gpu.persistence = true).unwrap();
    let [own, other] = [0, 1].map(|gpu| {
        let pod = host.start_named_process("monitoring", &format!("agent-{gpu}"), "agent");
        link(pod.process.join("fd/7"), host.path(format!("root/dev/nvidia{gpu}")));
        pod
    });
    host.sim().xid(0, 119).unwrap();
    host.wait_for_event(&format!(
        "not yet reset: process {} (\"agent\") in pod monitoring/agent-0 has it open",
        own.pid()
    ));
    assert!(resets(&host) == [0, 0] && host.sim().state().unwrap().gpus[0].persistence);
    drop(own);
    host.wait_for_event("gpu-0 has recovered");
    drop(other);
}

#[test]
fn a_process_that_has_the_name_of_the_plugins_workers_prevents_a_reset_too() {
    let (host, _plugin, _) = start("h100", 1, &[]);
    let pod = host.start_named_process("team", "job", "exe");
    link(pod.process.join("fd/7"), host.path("root/dev/nvidia0"));
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("(\"exe\") in pod team/job has it open");
    assert_eq!(resets(&host), [0]);
}

#[test]
fn a_holder_that_only_the_driver_sees_costs_no_attempt() {
    let (host, _plugin, _) = start("h100", 1, &["--max-resets=1", "--reset-interval=10"]);
    let unseen = File::open(host.path("root/gpu-sim/holders/0")).unwrap();
    unseen.lock_shared().unwrap();
    host.sim().xid(0, 119).unwrap();
    host.wait_for_event("In use by another client");
    drop(unseen);
    host.wait_for_event("gpu-0 has recovered");
    assert!(host.node()["status"].is_null(), "the last attempt asks for no reboot while it runs");
}

#[test]
fn before_ampere_a_gpu_is_reset_with_its_nvlink_peers_once_all_are_idle() {
    let (host, _plugin, kubelet) = start("v100", 4, &[]);
    let claims = [host.claim("peer", &["gpu-1"]), host.claim("apart", &["gpu-2"])];
    claims.iter().for_each(|claim| drop(kubelet.prepare(claim).unwrap()));
    host.sim().xid(0, 48).unwrap();
    host.wait_for_event("(UID uid-peer) holds its NVLink peer gpu-1, which must be reset with it");
    assert_eq!(resets(&host), [0; 4]);
    kubelet.unprepare(&claims[0]).unwrap();
    host.wait_for_event("gpu-0 has recovered");
    wait_for_count(&host, 4);
    assert_eq!(resets(&host), [1, 1, 0, 0]);
}

#[test]
fn a_gpu_that_does_not_tell_its_nvlink_peers_still_waits_for_them() {
    let host = host_with("v100", 2);
    host.sim().fail("nvmlDeviceGetNvLinkState", Effect::Unknown, Some(0)).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&host.claim("peer", &["gpu-1"])).unwrap();
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("holds its NVLink peer gpu-1");
}

#[test]
fn a_gpu_whose_nvlink_peer_is_excluded_is_not_reset() {
    let (host, _plugin, _) = start("v100", 2, &[]);
    host.annotate(json!({"gpu.nvidia.com/exclude": host.uuid(1)}));
    host.wait_for_devices(&["gpu-0"]);
    host.sim().xid(0, 48).unwrap();
    host.wait_for_event("its NVLink peer at 0000:1b:00.0 must be reset with it, but is excluded");
    assert_eq!(resets(&host), [0, 0]);
}

#[test]
fn an_a100_on_nvswitches_is_not_reset_without_a_fabric_manager() {
    let (host, _plugin, _) = start("a100", 1, &[]);
    write(host.path("root/proc/driver/nvidia-nvswitch/devices/0000:c4:00.0/information"), "");
    host.wait_for_devices(&[]);
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("can be reset alone only while nv-fabricmanager runs");
    assert_eq!(resets(&host), [0]);
}

#[test]
fn a_failed_remap_asks_for_a_replacement() {
    let (host, _plugin, _) = start("h100", 1, &[]);
    host.sim().remap(0, true).and_then(|()| host.sim().xid(0, 64)).unwrap();
    wait_for_condition(&host, REPLACEMENT, Some("must be replaced: a row remap has failed"));
    wait_for_taints(&host, &["gpu-0 xid=64"]);
    assert_eq!(resets(&host), [0]);
}

#[test]
fn what_no_reset_can_mend_asks_for_a_reboot() {
    let (host, _plugin, _) = start("h100", 3, &[]);
    let guest =
        Box::leak(Box::new(Profile { virtualization_mode: VGPU_GUEST, ..*Profile::named("l4").unwrap() }));
    host.sim().fail(CALL, Effect::NotSupported, Some(1)).unwrap();
    host.sim().update(|state| (state.gpus[0].recovery_action, state.gpus[2].profile) = (2, guest)).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=154"]);
    wait_until("a scan", || host.devices().is_some_and(|devices| json!(devices).to_string().contains("L4")));
    (0..3).for_each(|gpu| host.sim().xid(gpu, 119).unwrap());
    for why in ["the driver asks for a reboot", "it does not support a reset", "a vGPU can't be reset"] {
        wait_for_condition(&host, REBOOT, Some(why));
    }
    wait_for_taints(&host, &["gpu-0 xid=119", "gpu-1 xid=119", "gpu-2 xid=119"]);
    assert_eq!(resets(&host), [0; 3]);
}

#[test]
fn a_gpu_that_keeps_failing_gets_its_resets_across_restarts_then_one_reboot_and_then_no_more() {
    let flags = ["--max-resets=2", "--reset-interval=2"];
    let (host, plugin, _) = start("h100", 1, &flags);
    let fail = || {
        host.sim()
            .update_gpu(0, |gpu| gpu.outlasts_resets = true)
            .and_then(|()| host.sim().xid(0, 119))
            .unwrap()
    };
    fail();
    host.wait_for_event("the reset of gpu-0 has failed: after the reset, the driver asks for a reset");
    drop(plugin);
    let (plugin, _) = host.start(&[&[RESET], &flags[..]].concat());
    wait_for_condition(&host, REBOOT, Some("it has failed again after 2 resets in 24 hours"));
    wait_for_taints(&host, &["gpu-0 xid=119"]);

    drop(plugin);
    host.sim().reboot().unwrap();
    let _running = host.start(&[&[RESET], &flags[..]].concat());
    wait_for_condition(&host, REBOOT, None);
    wait_for_taints(&host, &[]);
    fail();
    wait_for_condition(&host, REPLACEMENT, Some("and a reboot has not helped"));
    wait_for_condition(&host, REBOOT, None);
    assert!(resets(&host)[0] <= 2, "{:?}", resets(&host));
}

#[test]
fn a_gpu_that_a_device_plugin_may_hand_out_is_not_reset() {
    let (host, _plugin, _) = start("h100", 1, &[]);
    write(host.state("device-plugin.json"), r#"{"ids": []}"#);
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("gpu-0 is withdrawn, but not yet reset: a device plugin");
    assert_eq!(resets(&host), [0]);
}

#[test]
fn a_gpu_is_not_reset_while_a_process_cannot_be_looked_into() {
    let (host, _plugin, _) = start("h100", 1, &[]);
    let unreadable = host.start_process();
    write(unreadable.process.join("fd"), "");
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("cannot tell which processes have it open");
    assert_eq!(resets(&host), [0]);
}

#[test]
fn a_gpu_that_cannot_be_closed_uses_up_its_attempts() {
    let (host, _plugin, _) = start("h100", 1, &["--max-resets=1", "--reset-interval=1"]);
    host.sim().update_gpu(0, |gpu| gpu.persistence = true).unwrap();
    host.sim().fail("nvmlDeviceSetPersistenceMode", Effect::Unknown, None).unwrap();
    host.sim().xid(0, 119).unwrap();
    host.wait_for_event("cannot turn persistence mode off");
    wait_for_condition(&host, REBOOT, Some("it has failed again after 1 resets"));
    assert_eq!(resets(&host), [0]);
}

#[test]
fn a_gpu_that_has_not_answered_since_the_start_asks_for_a_reboot_and_a_removed_one_for_nothing() {
    let host = host_with("h100", 2);
    let (plugin, _) = host.start(&[]);
    wait_for_count(&host, 2);
    host.sim().xid(1, 119).unwrap();
    wait_for_taints(&host, &["gpu-1 xid=119"]);
    drop(plugin);
    host.sim().fail("nvmlDeviceGetHandleByIndex", Effect::Unknown, Some(1)).unwrap();
    let (plugin, _) = host.start(&[RESET]);
    wait_for_condition(&host, REBOOT, Some("it does not answer"));
    assert_eq!(resets(&host), [0, 0]);

    drop(plugin);
    let faults = std::fs::read_to_string(host.state("faults.json")).unwrap();
    write(host.state("faults.json"), faults.replace(&host.uuid(1), "GPU-removed"));
    host.sim().repair().unwrap();
    let _running = host.start(&[RESET]);
    wait_for_condition(&host, REBOOT, None);
    host.sim().lose(0).unwrap();
    wait_for_condition(&host, REBOOT, Some("fallen off the bus"));
    assert!(!host.node()["status"].to_string().contains("GPU-removed"));
}

#[test]
fn a_damaged_history_starts_again() {
    let host = host_with("h100", 1);
    write(host.state(&format!("repairs/{}.json", host.uuid(0))), "{");
    let _running = host.start(&[RESET]);
    host.wait_for_event("starts again, because");
    wait_for_count(&host, 1);
    host.sim().xid(0, 119).unwrap();
    host.wait_for_event("gpu-0 has recovered");
}
