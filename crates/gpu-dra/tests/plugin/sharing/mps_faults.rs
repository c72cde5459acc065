//! Daemons, MPS pods and plugins that fail.

use std::fs::{self, File};

use testkit::{assert_has, wait_until};

use super::daemon::{Client, MpsPod};
use super::mps::limits;
use super::*;
use crate::host_with;

#[test]
fn a_daemon_outlives_the_plugin_and_comes_back_with_its_limits_when_it_dies() {
    let host = host_with("l4", 1);
    let (_pod, (plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
    let claim = claim(&host, "a", "gpu-0", mps("GpuConfig", limits()));
    let devices = kubelet.prepare(&claim).unwrap();
    let client = Client::of(&host, &devices);
    let first = client.daemon();

    plugin.terminate();
    let (plugin, kubelet) = host.start(&[MPS]);
    assert_eq!((kubelet.prepare(&claim).unwrap(), client.daemon()), (devices, first));

    drop(plugin);
    host.sim().crash_mps().unwrap();
    wait_until("another daemon", || {
        client.daemon().is_some_and(|now| Some(now) != first)
            && client.limits(0).as_deref() == Some("40.0 2G")
    });
    let (_plugin, kubelet) = host.start(&[MPS]);
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED]);
}

#[test]
fn the_daemons_own_error_is_the_prepares_and_one_that_passes_is_ridden_out() {
    let host = host_with("l4", 1);
    host.sim().refuse_mps("out of sockets").unwrap();
    let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
    let claim = claim(&host, "a", "gpu-0", mps("GpuConfig", limits()));
    assert_has(kubelet.prepare(&claim).unwrap_err(), "out of sockets");

    let (_plugin, kubelet) = host.start(&[MPS, "--device-wait-time=40"]);
    let spec = host.path("cdi/k8s.gpu.nvidia.com-claim_uid-a.json");
    fs::remove_file(&spec).unwrap();
    std::thread::scope(|scope| {
        let prepare = scope.spawn(|| kubelet.prepare(&claim));
        wait_until("the wait for the daemon", || spec.exists());
        host.sim().repair().unwrap();
        prepare.join().unwrap().unwrap();
    });
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED]);
}

#[test]
fn without_an_mps_pod_prepare_says_so_and_unprepare_works() {
    let host = host_with("l4", 1);
    let (_plugin, kubelet) = host.start(&[MPS]);
    let claim = claim(&host, "a", "gpu-0", mps("GpuConfig", limits()));
    assert_has(kubelet.prepare(&claim).unwrap_err(), "no gpu-dra-mps pod is running on this node");
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED]);

    let pod = MpsPod::start(&host);
    kubelet.prepare(&claim).unwrap();
    drop(pod);
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED]);
}

#[test]
fn a_lost_records_daemon_and_mode_are_cleared_and_a_stuck_gpu_does_not_hold_that_up() {
    let host = host_with("l4", 2);
    let (_pod, (plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
    let plain = host.claim("plain", &["gpu-1"]);
    kubelet.prepare(&plain).and_then(|_| kubelet.unprepare(&plain)).unwrap();
    kubelet.prepare(&claim(&host, "a", "gpu-0", mps("GpuConfig", limits()))).unwrap();
    drop(plugin);
    let entry = host.state("holders").join(host.uuid(0)).join("uid-a");
    for file in [host.state("claims/uid-a.json"), entry, host.path("cdi/k8s.gpu.nvidia.com-claim_uid-a.json")]
    {
        fs::remove_file(file).unwrap();
    }

    // Hold the other GPU's lock, as a call that hangs on that GPU would.
    let stuck = File::open(host.state("holders").join(host.uuid(1))).unwrap();
    stuck.lock().unwrap();
    let _running = host.start(&[MPS]);
    wait_until("the sweep", || names_in(host.state("settings")).is_empty());
    assert_restored(&host, &[UNTOUCHED; 2]);
}
