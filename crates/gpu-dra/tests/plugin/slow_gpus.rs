//! NVML as slow as on real GPUs, under the default deadlines. The tests assert an order, never a speed.

use std::fs::File;
use std::time::Duration;

use gpu_sim::model::state::{CHANGING, HANGING};
use gpu_sim::{Effect, Latency};
use testkit::{Host, wait_until};

use crate::host_with;
use crate::mig::{ON_DEMAND, partitions, small, wait_for_count};

fn slow_host(gpus: u32, latency: Latency) -> Host {
    let host = host_with("h100", gpus);
    host.sim().update(|state| state.latency = latency).unwrap();
    host
}

#[track_caller]
fn assert_nothing_was_amiss(plugin: &testkit::Plugin) {
    let log = plugin.log();
    assert!(!["hang", "no answer", "left out", "unnoticed"].iter().any(|word| log.contains(word)), "{log}");
}

#[test]
fn eight_gpus_without_persistence_mode_are_healthy_and_watched_once_they_are_published() {
    // With a GPU excluded, the others are opened by their first queries, and not by NVML's start.
    let host = slow_host(9, Latency { wake_ms: 3000, mig_ms: 0 });
    host.annotate(serde_json::json!({"gpu.nvidia.com/exclude": host.uuid(8)}));
    let (plugin, _) = host.start(&[]);
    wait_for_count(&host, 8);
    assert_nothing_was_amiss(&plugin);
    host.sim().xid(7, 48).unwrap();
    host.wait_for_event("gpu-7 is unschedulable: XID 48");
}

#[test]
fn a_gpu_that_does_not_answer_during_a_slow_mig_change_is_not_called_hung() {
    let host = slow_host(2, Latency { wake_ms: 1000, mig_ms: 10_000 });
    host.sim().partition(0, "").unwrap();
    // The deadline of a query is shorter than the change.
    let (plugin, kubelet) = host.start(&[ON_DEMAND, "--nvml-timeout=5"]);
    wait_for_count(&host, 52);
    kubelet.prepare(&host.claim("a", &[&small(0)])).unwrap();
    assert_nothing_was_amiss(&plugin);
}

#[test]
fn a_gpu_that_someone_else_keeps_busy_for_ten_seconds_is_not_called_hung() {
    let host = slow_host(2, Latency { wake_ms: 0, mig_ms: 1 });
    let (plugin, _) = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    let changing = File::open(host.path("root").join(CHANGING).join("0")).unwrap();
    changing.lock().unwrap();
    host.sim().xid(1, 13).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(10));
    drop(changing);
    host.wait_for_event("gpu-1 reported XID 13");
    assert_nothing_was_amiss(&plugin);
}

#[test]
fn a_mode_change_that_does_not_end_stalls_neither_claims_nor_the_watch_on_other_gpus() {
    let host = host_with("h100", 3);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND, "--nvml-timeout=100"]);
    wait_for_count(&host, 78);
    host.sim().fail("nvmlDeviceSetMigMode", Effect::Hang, Some(0)).unwrap();
    let (stalled, other) =
        (host.claim("stalled", &[&small(0)]), host.claim("other", &["gpu-1-mig-1g10gb-19-0"]));
    std::thread::scope(|scope| {
        let stalled = scope.spawn(|| kubelet.prepare(&stalled));
        wait_until("the mode change", || host.path("root").join(HANGING).exists());
        kubelet.prepare(&other).unwrap();
        host.sim().xid(2, 48).unwrap();
        host.wait_for_event("gpu-2 is unschedulable");
        assert!(!stalled.is_finished());
        host.sim().repair().unwrap();
        stalled.join().unwrap().unwrap();
    });
    assert_eq!([0, 1].map(|gpu| partitions(&host, gpu).len()), [1, 1]);
}

#[test]
fn a_prepare_stops_waiting_for_the_first_health_check_of_a_gpu_that_has_gone() {
    let host = host_with("h100", 2);
    host.sim().fail("nvmlDeviceRegisterEvents", Effect::Hang, None).unwrap();
    let ((_plugin, kubelet), claim) = (host.start(&["--nvml-timeout=300"]), host.claim("a", &["gpu-0"]));
    wait_until("the health monitor's start", || host.path("root").join(HANGING).exists());
    let refusal = std::thread::scope(|scope| {
        let prepare = scope.spawn(|| kubelet.prepare(&claim));
        std::thread::sleep(Duration::from_secs(1));
        host.annotate(serde_json::json!({"gpu.nvidia.com/exclude": "gpu-0"}));
        prepare.join().unwrap().unwrap_err()
    });
    // On a busy machine, the GPU may be gone before the prepare starts.
    assert!(["no longer shows", "has no device"].iter().any(|cause| refusal.contains(cause)), "{refusal}");
}
