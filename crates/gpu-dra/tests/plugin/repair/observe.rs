//! The default mode, and the Events about a fault.

use testkit::{NODE, assert_has, wait_for, wait_until};

use super::{REBOOT, host_with_driver_550, resets, wait_for_condition};
use crate::faults::wait_for_taints;
use crate::{METRICS, host_with};

#[test]
fn an_administrators_reset_needs_no_exclusion_and_no_annotation() {
    let host = host_with("h100", 2);
    let (plugin, _kubelet) = host.start(&[METRICS]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    let reset = |gpu| host.nvidia_smi(&["-r", "-i", &host.uuid(gpu)]).status.success();
    assert!(!reset(0), "the health monitor has a healthy GPU open");

    host.sim().xid(0, 119).unwrap();
    host.wait_for_event("It returns after any reset");
    wait_for_taints(&host, &["gpu-0 xid=119"]);
    // A scan opens the GPU for a moment.
    wait_until("the reset", || reset(0));
    assert!(!reset(1), "the other GPU is still monitored");
    wait_for_taints(&host, &[]);
    host.wait_for_event("gpu-0 has recovered from this: XID 119");
    plugin.wait_for_metric("nvidia_dra_gpu_repair_duration_seconds_count 1");
    wait_until("the monitor's return", || {
        std::fs::File::open(host.path("root/gpu-sim/holders/0")).unwrap().try_lock().is_err()
    });
    assert_eq!(resets(&host), [1, 0]);
}

#[test]
fn a_reset_while_no_plugin_runs_is_seen_and_the_default_mode_resets_nothing() {
    let host = host_with("h100", 1);
    let (plugin, _) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    host.sim().xid(0, 48).unwrap();
    host.wait_for_event("the driver asks for a reset of the GPU");
    plugin.terminate();
    assert_eq!(resets(&host), [0]);
    wait_until("the reset", || host.nvidia_smi(&["-r", "-i", "0"]).status.success());
    let _running = host.start(&[]);
    host.wait_for_event("gpu-0 has recovered from this: XID 48");
}

#[test]
fn an_old_driver_shows_a_reset_only_by_finishing_a_row_remap() {
    let host = host_with_driver_550(2);
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    host.sim()
        .remap(1, false)
        .and_then(|()| host.sim().xid(0, 48))
        .and_then(|()| host.sim().xid(1, 48))
        .unwrap();
    host.wait_for_event("After a reset of your own, run: kubectl annotate --overwrite node node-1 gpu.nvidia.com/repaired=gpu-0@");
    wait_until("the pending remap", || {
        std::fs::read_to_string(host.state("faults.json")).unwrap().contains("askedFor")
    });
    wait_until("the reset", || host.nvidia_smi(&["-r", "-i", "0,1"]).status.success());
    host.wait_for_event("gpu-1 has recovered");
    wait_for_taints(&host, &["gpu-0 xid=48"]);
}

#[test]
fn a_fault_is_told_on_the_node_and_on_each_pod_that_it_hurts() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let claims = [host.claim("hurt", &["gpu-0"]), host.claim("spared", &["gpu-1"])];
    let _pods = claims.each_ref().map(|claim| (host.run_pod(claim), kubelet.prepare(claim).unwrap()));
    host.sim().xid(0, 119).unwrap();

    let account = format!(
        "XID 119 (GSP timeout), and the driver asks for a reset of the GPU. The GPU is {} at 0000:1a:00.0.",
        host.uuid(0)
    );
    host.wait_for_event(&format!("gpu-0 is unschedulable: {account} Affected pods: default/hurt-pod. "));
    let told = host.api.events_about("hurt-pod");
    assert_eq!(told.len(), 1, "{told:?}");
    assert_has(&told[0], format!("GpuUnhealthy: gpu-0 of claim hurt has become unhealthy: {account}"));
    assert_eq!(host.api.events_about("spared-pod"), crate::NOTHING);
}

#[test]
fn a_lost_gpu_gives_one_account_and_asks_for_a_reboot() {
    let host = host_with("h100", 2);
    let sentinel = host.path("reboot-required");
    let _running = host.start(&[&format!("--reboot-sentinel={}", sentinel.display())]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    assert!(!sentinel.exists() && host.node()["status"].is_null());
    host.sim().lose(0).unwrap();
    wait_for_condition(&host, REBOOT, Some("needs a reboot: it has fallen off the bus"));
    assert_has(std::fs::read_to_string(&sentinel).unwrap(), host.uuid(0));

    host.sim().repair().unwrap();
    wait_for_condition(&host, REBOOT, None);
    assert!(!sentinel.exists());
    let mut events = wait_for(
        "the recovery",
        || host.api.events_about(NODE),
        |events| events.concat().contains("GpuRecovered"),
    );
    events.sort();
    let reasons = Vec::from_iter(events.iter().map(|event| event.split(':').next().unwrap()));
    assert_eq!(reasons, ["GpuRecovered", "GpuRepair", "GpuUnhealthy"], "{events:?}");
    assert_has(&events[2], "the GPU is lost");
}

#[test]
fn an_xid_that_follows_a_reset_keeps_the_gpu_unschedulable_even_if_the_driver_asks_for_nothing() {
    let host = host_with("h100", 2);
    let (plugin, _) = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    (0..2).for_each(|gpu| host.sim().xid(gpu, 119).unwrap());
    let requests =
        || std::fs::read_to_string(host.state("faults.json")).unwrap_or_default().matches("askedFor").count();
    wait_until("the driver's requests", || requests() == 2);

    plugin.while_stopped(|| host.sim().xid(0, 119).and_then(|()| host.sim().repair()).unwrap());
    host.wait_for_event("gpu-1 has recovered");
    wait_for_taints(&host, &["gpu-0 xid=119"]);
}
