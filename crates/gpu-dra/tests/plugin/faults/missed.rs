//! Faults that NVML's XID event does not deliver, or that come while nothing listens.

use std::fs;

use gpu_sim::model::state::HANGING;
use gpu_sim::{Effect, Hardware};
use serde_json::json;
use testkit::{Host, assert_has, wait_until};

use super::{METRICS, taints, wait_for_taints};
use crate::mig::{ON_DEMAND, small, wait_for_count};
use crate::{NOTHING, PROGRAM, host_with};

/// Driver 550 has neither a recovery action nor the two newer NVML events.
fn host_with_driver_550(gpus: u32) -> Host {
    let host = Host::bare(PROGRAM);
    let driver_version = "550.163.01".parse().unwrap();
    host.install(&Hardware { driver_version, ..Hardware::new("l4", gpus).unwrap() });
    host
}

fn count_line(host: &Host, gpu: usize, xid: u64, count: u32) -> String {
    format!(r#"nvidia_dra_xid_errors_total{{gpu="gpu-{gpu}",uuid="{}",xid="{xid}"}} {count}"#, host.uuid(gpu))
}

#[test]
fn the_recovery_action_decides_about_an_xid_that_is_often_harmless() {
    let host = host_with("gb200", 2);
    let _running = host.start(&[]);
    wait_for_count(&host, 2);
    host.sim().xid(0, 109).and_then(|()| host.sim().xid(1, 149)).unwrap();
    host.wait_for_event("gpu-1 reported XID 149, and stays");
    assert_eq!(taints(&host.devices().unwrap()), NOTHING);

    host.sim().xid(1, 154).unwrap();
    wait_for_taints(&host, &["gpu-1 xid=149"]);
    host.wait_for_event("the driver asks for a reset of the GPU");
    host.sim().repair().unwrap();
    wait_for_taints(&host, &[]);
}

#[test]
fn each_fatal_xid_counts_on_an_idle_gpu_also_without_a_recovery_action() {
    let fatal = [46, 62, 79, 110, 119, 120, 136, 140, 143, 155, 156, 158];
    let host = host_with_driver_550(12);
    let _running = host.start(&[]);
    wait_for_count(&host, 12);
    fatal.iter().enumerate().for_each(|(gpu, code)| host.sim().xid(gpu, *code).unwrap());
    let expected =
        Vec::from_iter(fatal.iter().enumerate().map(|(gpu, code)| format!("gpu-{gpu} xid={code}")));
    wait_for_taints(&host, &Vec::from_iter(expected.iter().map(String::as_str)));
}

#[test]
fn without_the_kernel_log_the_recovery_action_counts_and_the_gap_is_reported() {
    let host = host_with("h100", 2);
    let (plugin, _) = host.start(&["--kmsg-path=/nonexistent", METRICS]);
    wait_for_count(&host, 2);
    host.wait_for_event("cannot read the kernel log /nonexistent");
    host.sim().xid(0, 143).and_then(|()| host.sim().xid(1, 48)).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=154", "gpu-1 xid=48"]);
    plugin.wait_for_metric(&count_line(&host, 1, 48, 1));
}

#[test]
fn an_xid_from_while_no_plugin_ran_is_in_the_first_slice_and_counts_once() {
    for host in [host_with("l4", 2), host_with_driver_550(2)] {
        host.sim().xid(0, 95).unwrap();
        let (plugin, _) = host.start(&[METRICS]);
        assert_eq!(taints(&host.wait_for_devices(&["gpu-0", "gpu-1"])), ["gpu-0 xid=95"]);
        assert_eq!(host.api.slices()[0]["spec"]["pool"]["generation"], 1);
        host.sim().xid(1, 31).unwrap();
        plugin.wait_for_metric(&count_line(&host, 1, 31, 1));
        plugin.wait_for_metric(&count_line(&host, 0, 95, 1));

        host.sim().repair().unwrap();
        host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-0"}));
        wait_for_taints(&host, &[]);
        plugin.terminate();
        host.annotate(json!({}));
        let (plugin, _) = host.start(&[METRICS]);
        host.sim().xid(1, 13).unwrap();
        plugin.wait_for_metric(&count_line(&host, 1, 13, 1));
        assert_eq!(plugin.get("/metrics").matches("nvidia_dra_xid_errors_total{").count(), 1);
        assert_eq!(taints(&host.devices().unwrap()), NOTHING);
    }
}

#[test]
fn a_replayed_xid_does_not_count_after_a_reset_a_driver_load_or_a_repair() {
    type Step = fn(&Host);
    let cases: [(Host, Step); 3] = [
        (host_with("l4", 2), |host| host.sim().repair().unwrap()),
        (host_with_driver_550(2), |host| host.sim().unload().and_then(|()| host.sim().load()).unwrap()),
        (host_with_driver_550(2), |host| host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-0@1"}))),
    ];
    for (host, remedy) in cases {
        host.sim().xid(0, 48).unwrap();
        remedy(&host);
        host.sim().xid(1, 48).unwrap();
        let _running = host.start(&[]);
        assert_eq!(taints(&host.wait_for_devices(&["gpu-0", "gpu-1"])), ["gpu-1 xid=48"]);
    }

    let host = host_with("h100", 2);
    host.sim().xid(0, 48).and_then(|()| host.sim().xid(1, 48)).and_then(|()| host.sim().repair()).unwrap();
    host.sim().remap(1, false).unwrap();
    let _running = host.start(&[]);
    assert_eq!(taints(&host.wait_for_devices(&["gpu-0", "gpu-1"])), ["gpu-1 xid=48"]);
    host.wait_for_event("gpu-0 logged XID 48 while it was not watched");
}

#[test]
fn an_excluded_gpus_xid_counts_when_it_is_back_also_after_a_restart() {
    let host = host_with_driver_550(2);
    host.annotate(json!({"gpu.nvidia.com/exclude": host.uuid(0)}));
    let (plugin, _) = host.start(&[]);
    host.wait_for_devices(&["gpu-1"]);
    host.sim().xid(0, 62).and_then(|()| host.sim().xid(1, 13)).unwrap();
    host.wait_for_event("gpu-1 reported XID 13");
    plugin.terminate();

    let _running = host.start(&[]);
    host.annotate(json!({}));
    wait_for_taints(&host, &["gpu-0 xid=62"]);
}

#[test]
fn an_xid_during_its_gpus_mode_switch_is_not_lost() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND, "--unhealthy-xids=94"]);
    wait_for_count(&host, 26);
    host.sim().fail("nvmlDeviceSetMigMode", Effect::Hang, None).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| kubelet.prepare(&host.claim("a", &[&small(0)])));
        wait_until("the switch", || host.path("root").join(HANGING).exists());
        host.sim().xid(0, 94).and_then(|()| host.sim().repair()).unwrap();
    });
    host.wait_for_event("gpu-0 is unschedulable: XID 94");
}

#[test]
fn a_gpu_that_only_the_bus_shows_is_reported_unless_it_is_excluded() {
    let host = host_with("h100", 3);
    host.sim().unlist(1).unwrap();
    let (plugin, _) = host.start(&[METRICS]);
    host.wait_for_devices(&["gpu-0", "gpu-2"]);
    host.wait_for_event("the GPU at 0000:1b:00.0 is left out: it is on the PCI bus");
    plugin.wait_for_metric("nvidia_dra_unresponsive_gpus 1");
    let doctor = host.command().arg("doctor").output().unwrap();
    assert_has(String::from_utf8_lossy(&doctor.stdout), "the GPU at 0000:1b:00.0 is left out");

    host.annotate(json!({"gpu.nvidia.com/exclude": "0000:1b:00.0"}));
    plugin.wait_for_metric("nvidia_dra_unresponsive_gpus 0");
    assert!(!plugin.log().contains("of no GPU here"));
}

#[test]
fn a_gpu_whose_firmware_hangs_is_tainted_and_has_one_probe_in_flight() {
    let host = host_with("h100", 3);
    for gpu in [1, 2] {
        host.sim().fail("nvmlDeviceGetEccMode", Effect::NotSupported, Some(gpu)).unwrap();
    }
    host.sim().fail("nvmlDeviceGetPcieReplayCounter", Effect::NotSupported, Some(2)).unwrap();
    let _running = host.start(&["--nvml-timeout=4"]);
    wait_for_count(&host, 3);
    host.sim().fail("nvmlDeviceGetEccMode", Effect::Hang, Some(0)).unwrap();
    host.sim().fail("nvmlDeviceGetPcieReplayCounter", Effect::Hang, Some(1)).unwrap();
    wait_until("the first probes", || host.path("root").join(HANGING).exists());
    let mut calls = String::new();
    wait_until("a taint", || {
        let before = fs::read_to_string(host.path("root").join(HANGING)).unwrap();
        let is_tainted = host.state("faults.json").exists();
        calls = if is_tainted { std::mem::take(&mut calls) } else { before };
        is_tainted
    });
    assert_eq!(calls.matches("nvmlDeviceGetEccMode").count(), 1, "{calls}");
    wait_for_taints(&host, &["gpu-0 hung", "gpu-1 hung"]);
}

#[test]
fn no_annotation_lifts_a_partitioned_gpus_fault_while_the_driver_asks_for_a_reset() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@0").unwrap();
    let _running = host.start(&[]);
    wait_for_count(&host, 1);
    host.sim().xid(0, 48).unwrap();
    wait_for_taints(&host, &[&format!("{} xid=48", small(0))]);
    host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-0"}));
    host.wait_for_event("gpu-0 answers, but stays unschedulable: the driver asks for a reset");
    assert_eq!(taints(&host.devices().unwrap()).len(), 1);
    host.sim().repair().unwrap();
    wait_for_taints(&host, &[]);
}

#[test]
fn a_recovery_action_that_cannot_be_read_lifts_no_fault_and_raises_none() {
    let host = host_with("h100", 2);
    let _running = host.start(&[]);
    host.sim().xid(0, 154).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=154"]);
    host.sim().fail("nvmlDeviceGetFieldValues", Effect::Unknown, None).unwrap();
    host.wait_for_event("gpu-1 stays schedulable, though the driver does not tell");
    assert_eq!(taints(&host.devices().unwrap()), ["gpu-0 xid=154"]);
}

#[test]
fn with_its_faults_damaged_an_old_annotation_hides_no_later_xid() {
    let host = host_with_driver_550(1);
    host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-0@1"}));
    let (plugin, _) = host.start(&[]);
    wait_for_count(&host, 1);
    host.sim().xid(0, 48).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=48"]);
    plugin.terminate();
    fs::write(host.state("faults.json"), "damaged").unwrap();
    host.api.wipe_slices();
    let _running = host.start(&[]);
    assert_eq!(taints(&host.wait_for_devices(&["gpu-0"])), ["gpu-0 xid=48"]);
}

#[test]
fn a_failed_remap_is_a_fault_without_its_xid() {
    let host = host_with("h100", 2);
    host.sim().remap(1, true).unwrap();
    let _running = host.start(&[]);
    assert_eq!(taints(&host.wait_for_devices(&["gpu-0", "gpu-1"])), ["gpu-1 xid=64"]);
}

#[test]
fn one_failed_scan_withdraws_nothing_and_lasting_ones_do_not_stop_the_watch() {
    let host = host_with("h100", 2);
    let (plugin, _) = host.start(&["--kmsg-path=/nonexistent"]);
    wait_for_count(&host, 2);
    host.sim().fail("nvmlInit_v2", Effect::Unknown, None).unwrap();
    host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-1"}));
    plugin.wait_for_log("a scan has failed, so the last one stands");

    host.wait_for_devices(&[]);
    host.sim().xid(0, 48).and_then(|()| host.sim().repair()).unwrap();
    wait_for_count(&host, 2);
    wait_for_taints(&host, &["gpu-0 xid=48"]);
}

#[test]
fn an_empty_list_of_xids_is_the_default_and_none_is_reported() {
    let host = host_with("l4", 1);
    let (plugin, _) = host.start(&["--unhealthy-xids=None"]);
    host.wait_for_event("no XID makes a GPU unhealthy");
    plugin.terminate();
    let _running = host.start(&["--unhealthy-xids="]);
    host.sim().xid(0, 48).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=48"]);
}
