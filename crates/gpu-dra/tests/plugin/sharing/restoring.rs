//! A GPU's settings are restored, whatever happens in between.

use std::fs::{self, File};
use std::time::Duration;

use gpu_sim::Effect;
use testkit::{assert_has, wait_until};

use super::daemon::MpsPod;
use super::*;
use crate::host_with;

#[test]
fn only_what_is_asked_for_changes_and_what_was_there_comes_back() {
    let host = host_with("h100", 2);
    host.sim().set_time_slice(0, "medium").unwrap();
    host.sim().set_compute_mode(0, "exclusive_process").unwrap();
    let (plugin, kubelet) = host.start(&[]);
    let claim = claim(&host, "a", "gpu-0", time_slicing("Long"));
    kubelet.prepare(&claim).unwrap();
    assert_eq!([settings(&host, 0), settings(&host, 1)], [("Long", "Exclusive_Process"), UNTOUCHED]);

    // A second prepare must not mistake the first one's change for the original settings.
    drop(plugin);
    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&claim).unwrap();
    finish(&host, &kubelet, &[&claim], &[("Medium", "Exclusive_Process"), UNTOUCHED]);
}

/// Kills the plugin during the NVML function `call`, in a prepare or else in an unprepare.
fn kill_in(call: &str, is_preparing: bool, config: Value, wanted: (&str, &str), prepares_again: bool) {
    let (host, before) = (host_with("l4", 1), ("Short", "Prohibited"));
    host.sim().set_time_slice(0, before.0).and_then(|()| host.sim().set_compute_mode(0, before.1)).unwrap();
    let (_pod, (plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
    let claim = claim(&host, "a", "gpu-0", config);
    if !is_preparing {
        kubelet.prepare(&claim).unwrap();
    }
    host.sim().fail(call, Effect::Hang, None).unwrap();
    std::thread::scope(|scope| {
        if is_preparing {
            scope.spawn(|| kubelet.prepare_all(std::slice::from_ref(&claim), Duration::from_secs(600)));
        } else {
            scope.spawn(|| kubelet.unprepare(&claim));
        }
        wait_until(call, || host.path("root").join(gpu_sim::model::state::HANGING).exists());
        drop(plugin);
    });
    host.sim().repair().unwrap();
    wait_until("the call's end", || {
        File::open(host.path("root/gpu-sim/clients")).unwrap().try_lock().is_ok()
    });
    // The call may have got through or not. This is the case that leaves something to restore.
    if call.contains("Set") && !prepares_again {
        host.sim()
            .set_time_slice(0, wanted.0)
            .and_then(|()| host.sim().set_compute_mode(0, wanted.1))
            .unwrap();
    }

    let (_plugin, kubelet) = host.start(&[MPS, "--device-wait-time=30"]);
    if prepares_again {
        kubelet.prepare(&claim).unwrap();
        assert_eq!(settings(&host, 0), wanted, "{call}");
    }
    finish(&host, &kubelet, &[&claim], &[before]);
}

fn kill_at_each_step([get, set]: [&str; 2], config: &Value, wanted: (&str, &str)) {
    for (call, is_preparing) in [(get, true), (set, true), (set, false)] {
        for prepares_again in [false, true] {
            kill_in(call, is_preparing, config.clone(), wanted, prepares_again);
        }
    }
}

#[test]
fn the_time_slice_comes_back_after_a_kill_at_any_step() {
    let calls = ["nvmlSimGetTimeSlice", "nvmlSimSetTimeSlice"];
    kill_at_each_step(calls, &time_slicing("Long"), ("Long", "Prohibited"));
}

#[test]
fn the_compute_mode_comes_back_after_a_kill_at_any_step() {
    let calls = ["nvmlDeviceGetComputeMode", "nvmlDeviceSetComputeMode"];
    kill_at_each_step(calls, &mps("GpuConfig", json!({})), ("Short", "Exclusive_Process"));
}

#[test]
fn a_setting_that_cannot_be_restored_lets_the_pod_go_and_keeps_the_gpu_unschedulable() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let claim = claim(&host, "a", "gpu-0", time_slicing("Long"));
    kubelet.prepare(&claim).unwrap();
    host.sim().fail("nvmlSimSetTimeSlice", Effect::Unknown, None).unwrap();
    kubelet.unprepare(&claim).unwrap();
    host.wait_for_devices(&["gpu-1"]);
    assert_has(kubelet.prepare(&host.claim("next", &["gpu-0"])).unwrap_err(), "held");

    host.sim().repair().unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    wait_until("the release", || host.claim_files().is_empty());
    assert_restored(&host, &[UNTOUCHED; 2]);
}

#[test]
fn with_the_driver_gone_at_unprepare_the_setting_comes_back_when_the_driver_does() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[]);
    let claim = claim(&host, "a", "gpu-0", time_slicing("Long"));
    kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().fail("nvmlInit", Effect::Unknown, None).unwrap();
    let (plugin, kubelet) = host.start(&[]);
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(settings(&host, 0).0, "Long");

    drop(plugin);
    host.sim().repair().unwrap();
    let _running = host.start(&[]);
    wait_until("the release", || host.claim_files().is_empty());
    assert_restored(&host, &[UNTOUCHED]);
}

#[test]
fn what_an_earlier_boot_had_is_not_restored() {
    let host = host_with("h100", 1);
    host.sim().set_time_slice(0, "short").unwrap();
    let (plugin, kubelet) = host.start(&[]);
    let claim = claim(&host, "a", "gpu-0", time_slicing("Long"));
    kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().reboot().and_then(|()| host.sim().set_time_slice(0, "medium")).unwrap();

    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&claim).unwrap();
    assert_eq!(settings(&host, 0).0, "Long");
    finish(&host, &kubelet, &[&claim], &[("Medium", "Default")]);
}

#[test]
fn if_the_note_of_what_was_there_is_damaged_the_defaults_come_back() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let claim = claim(&host, "a", "gpu-0", time_slicing("Long"));
    kubelet.prepare(&claim).unwrap();
    fs::write(host.state(&format!("settings/{}.json", host.uuid(0))), "{").unwrap();
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED]);
}

#[test]
fn a_card_that_refuses_a_setting_fails_the_claim_and_stays_free() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[MPS]);
    host.sim().fail("nvmlDeviceSetComputeMode", Effect::Unknown, None).unwrap();
    let claim = claim(&host, "a", "gpu-0", mps("GpuConfig", json!({})));
    assert_has(kubelet.prepare(&claim).unwrap_err(), "cannot change the settings");
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED]);
}
