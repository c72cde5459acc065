//! Resets that succeed, also when the plugin is killed in the middle.

use gpu_sim::model::reset::CALL;
use gpu_sim::{Effect, Power};
use testkit::{assert_has, names_in, wait_for, wait_until};

use super::{RESET, ask_for_reset, host_with_driver_550, resets};
use crate::faults::wait_for_taints;
use crate::mig::{ON_DEMAND, partitions, small, wait_for_count};
use crate::sharing::settings;
use crate::{METRICS, NOTHING, host_with};

#[test]
fn a_faulty_gpu_is_reset_alone_and_gets_its_partitions_and_settings_back() {
    let host = host_with("h100", 2);
    let sim = host.sim();
    sim.partition(0, "3g.40gb@0:1+2 1g.10gb@6").unwrap();
    sim.set_compute_mode(0, "exclusive_process").and_then(|()| sim.set_time_slice(0, "long")).unwrap();
    sim.update_gpu(0, |gpu| (gpu.power.watts, gpu.persistence) = (400, true)).unwrap();
    let (plugin, kubelet) = host.start(&[RESET, METRICS]);
    let (published, before) = (wait_for_count(&host, 4), sim.state().unwrap().gpus.remove(0));
    let other = host.claim("other", &["gpu-1"]);
    let (_pod, devices) = (host.run_pod(&other), kubelet.prepare(&other).unwrap());
    let edits = host.edits(&devices);

    sim.xid(0, 119).unwrap();
    host.wait_for_event("The plugin resets it once no claim holds it");
    host.wait_for_event("gpu-0 has recovered from this: XID 119");
    wait_for("the same devices", || host.devices(), |now| now.as_ref() == Some(&published));
    assert_eq!(sim.state().unwrap().gpus[0], gpu_sim::Gpu { resets: 1, ..before });
    assert_eq!((resets(&host), host.edits(&devices)), (vec![1, 0], edits));
    kubelet.prepare(&host.claim("next", &[&small(6)])).unwrap();
    let uuid = host.uuid(0);
    plugin.wait_for_metric(&format!(
        r#"nvidia_dra_gpu_resets_total{{gpu="gpu-0",uuid="{uuid}",result="succeeded"}} 1"#
    ));
    plugin.wait_for_metric("nvidia_dra_gpu_reset_duration_seconds_count 1");
}

#[test]
fn the_plugins_own_reset_clears_a_fault_on_a_driver_that_shows_none() {
    let host = host_with_driver_550(1);
    let _running = host.start(&[RESET]);
    host.wait_for_devices(&["gpu-0"]);
    host.sim().xid(0, 48).unwrap();
    host.wait_for_event("gpu-0 has recovered from this: XID 48");
    wait_for_taints(&host, &[]);
    assert_eq!(resets(&host), [1]);
}

#[test]
fn a_gpu_that_no_longer_answers_is_reset() {
    let host = host_with("h100", 2);
    let _running = host.start(&[RESET]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    host.sim()
        .fail("nvmlDeviceGetMigMode", Effect::Unknown, Some(0))
        .and_then(|()| host.sim().xid(0, 120))
        .unwrap();
    host.wait_for_event("gpu-0 has recovered from this: XID 120");
    wait_for_taints(&host, &[]);
    assert_eq!(resets(&host), [1, 0]);
}

#[test]
fn a_release_that_the_fault_prevents_does_not_prevent_the_reset() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[RESET, ON_DEMAND]);
    let claim = host.claim("a", &[&small(0)]);
    kubelet.prepare(&claim).unwrap();
    host.sim()
        .fail("nvmlGpuInstanceDestroy", Effect::Unknown, Some(0))
        .and_then(|()| host.sim().xid(0, 119))
        .unwrap();
    kubelet.unprepare(&claim).unwrap();
    host.wait_for_event("gpu-0 has recovered");
    wait_until("the release", || host.claim_files().is_empty());
    assert_eq!((resets(&host), partitions(&host, 0)), (vec![1], Vec::new()));
}

#[test]
fn the_annotation_resets_an_idle_gpu_once_in_any_mode() {
    let host = host_with("h100", 2);
    let (plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-1"]);
    kubelet.prepare(&claim).unwrap();
    let entries = format!("GPU-0@1,\r\n {}@1; gpu-9", host.uuid(1));
    ask_for_reset(&host, &entries);
    host.wait_for_event(
        "gpu.nvidia.com/reset has \"gpu-9\", which is the name, UUID or PCI address of no GPU",
    );
    host.wait_for_event("gpu-1 is not yet reset: claim default/a (UID uid-a) holds it");
    host.wait_for_event("the reset of gpu-0 has succeeded");
    host.wait_for_devices(&["gpu-0"]);
    assert_eq!(resets(&host), [1, 0]);
    kubelet.unprepare(&claim).unwrap();
    host.wait_for_event("the reset of gpu-1 has succeeded");
    host.wait_for_devices(&["gpu-0", "gpu-1"]);

    plugin.terminate();
    let _running = host.start(&[]);
    ask_for_reset(&host, &format!("{entries} gpu-0@2"));
    wait_until("the second reset", || resets(&host)[0] == 2);
    ask_for_reset(&host, "");
    wait_until("the end of the history", || names_in(host.state("repairs")) == NOTHING);
    assert_eq!(resets(&host), [2, 1]);
}

#[test]
fn a_kill_at_any_step_of_a_reset_loses_nothing() {
    for call in [
        "nvmlDeviceSetPersistenceMode",
        CALL,
        "nvmlDeviceCreateGpuInstanceWithPlacement",
        "nvmlGpuInstanceCreateComputeInstance",
        "nvmlDeviceSetPowerManagementLimit",
    ] {
        let host = host_with("h100", 1);
        let sim = host.sim();
        sim.partition(0, "1g.10gb@0 1g.10gb@1").and_then(|()| sim.set_time_slice(0, "short")).unwrap();
        sim.update_gpu(0, |gpu| (gpu.power.watts, gpu.persistence) = (300, true)).unwrap();
        let flags = [RESET, "--reset-interval=1"];
        let (plugin, _) = host.start(&flags);
        let published = wait_for_count(&host, 2);
        sim.fail(call, Effect::Hang, None).and_then(|()| sim.xid(0, 119)).unwrap();
        wait_until(call, || {
            std::fs::read_to_string(host.path("root/gpu-sim/hanging")).is_ok_and(|calls| calls.contains(call))
        });
        drop(plugin);

        let (_plugin, kubelet) = host.start(&flags);
        sim.update(|state| state.faults.clear()).unwrap();
        wait_for(call, || host.devices(), |now| now.as_ref() == Some(&published));
        let gpu = sim.state().unwrap().gpus.remove(0);
        assert_eq!(
            (gpu.power, gpu.persistence, gpu.recovery_action),
            (Power { watts: 300, ..Power::default() }, true, 0),
            "{call}"
        );
        assert_eq!((settings(&host, 0).0, partitions(&host, 0).len()), ("Short", 2), "{call}");
        kubelet.prepare(&host.claim("a", &[&small(1)])).unwrap();
    }
}

#[test]
fn a_claim_that_was_allocated_before_the_withdrawal_waits_for_the_restore() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@0").unwrap();
    host.sim().fail("nvmlDeviceCreateGpuInstanceWithPlacement", Effect::Unknown, None).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    wait_for_count(&host, 1);
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("cannot restore the partitions and settings of gpu-0");
    let claim = host.claim("a", &[&small(0)]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "its GPU is being reset");
    host.sim().repair().unwrap();
    wait_for_count(&host, 1);
    kubelet.prepare(&claim).unwrap();
    assert_eq!(resets(&host), [1]);
}

#[test]
fn a_second_reset_keeps_its_own_record_until_the_gpu_is_restored() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@0").unwrap();
    let _running = host.start(&[]);
    ask_for_reset(&host, "gpu-0@1");
    host.wait_for_event("the reset of gpu-0 has succeeded");
    wait_for_count(&host, 1);

    host.sim().fail("nvmlDeviceCreateGpuInstanceWithPlacement", Effect::Unknown, None).unwrap();
    host.sim().fail(CALL, Effect::Delay(3000), None).unwrap();
    ask_for_reset(&host, "gpu-0@2");
    host.wait_for_event("cannot restore the partitions and settings of gpu-0");
    host.sim().repair().unwrap();
    wait_for_count(&host, 1);
    assert_eq!((resets(&host), partitions(&host, 0).len()), (vec![2], 1));
}

#[test]
fn a_gpu_with_no_fault_stays_withdrawn_until_it_passes_the_checks_after_its_reset() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    wait_for_count(&host, 1);
    host.sim().fail(CALL, Effect::Unknown, None).and_then(|()| host.sim().remap(0, false)).unwrap();
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("gpu-0 fails its checks: after the reset, a row remap is still pending");
    assert_has(kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap_err(), "its GPU is being reset");
    host.wait_for_devices(&[]);
    host.sim().repair().unwrap();
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn an_ended_claims_power_limit_does_not_outlast_an_interrupted_reset() {
    let (host, flags) = (host_with("a100", 1), ["--allow-power-settings"]);
    host.sim().update_gpu(0, |gpu| gpu.persistence = true).unwrap();
    let ((plugin, kubelet), claim) = (host.start(&flags), crate::power::tuned_claim(&host));
    kubelet.prepare(&claim).unwrap();
    host.sim().fail("nvmlDeviceSetPowerManagementLimit", Effect::Unknown, None).unwrap();
    kubelet.unprepare(&claim).unwrap();
    host.sim().fail("nvmlDeviceSetPersistenceMode", Effect::Unknown, None).unwrap();
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("cannot turn persistence mode off");

    drop(plugin);
    host.sim().update(|state| state.faults.clear()).unwrap();
    let _running = host.start(&flags);
    host.wait_for_event("the reset of gpu-0 has succeeded");
    wait_until("the release", || host.claim_files().is_empty());
    wait_for_count(&host, 1);
    assert_eq!(host.sim().state().unwrap().gpus[0].power, Power::default());
}

#[test]
fn an_ended_claims_partition_is_not_restored_on_a_gpu_that_has_not_answered_since() {
    let (host, flags) = (host_with("h100", 1), [ON_DEMAND, "--skip-hand-over-check", "-v=5"]);
    let ((plugin, kubelet), claim) = (host.start(&flags), host.claim("a", &[&small(0)]));
    kubelet.prepare(&claim).unwrap();
    let scan = |excluded: &str| {
        let scans = || plugin.log().matches("scanned the node").count();
        let before = scans();
        host.annotate(serde_json::json!({"gpu.nvidia.com/exclude": excluded}));
        wait_until("a scan", || scans() > before);
    };
    // The first of two scans may have begun before the last change.
    let rescan = || ["gpu-7", "gpu-8"].into_iter().for_each(scan);
    rescan();
    host.sim().fail("nvmlDeviceGetHandleByIndex", Effect::Unknown, Some(0)).unwrap();
    rescan();
    kubelet.unprepare(&claim).unwrap();
    assert!(host.claim_files().is_empty() && partitions(&host, 0).is_empty());
    rescan();
    // `nvidia-smi` needs the first call too, so another one keeps the GPU from answering now.
    host.sim().fail("nvmlDeviceGetMigMode", Effect::Unknown, Some(0)).unwrap();
    host.sim().update(|state| drop(state.faults.remove(0))).unwrap();

    ask_for_reset(&host, "gpu-0");
    wait_until("the reset", || resets(&host) == [1]);
    host.sim().repair().unwrap();
    wait_until("its end", || host.devices().is_some_and(|devices| !devices.is_empty()));
    assert_eq!(partitions(&host, 0), NOTHING);
}

#[test]
fn the_other_plugin_of_a_rollout_plans_no_claim_from_a_scan_that_it_made_during_a_reset() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@0").unwrap();
    host.sim().fail("nvmlDeviceCreateGpuInstanceWithPlacement", Effect::Unknown, None).unwrap();
    let _owner = host.start(&[ON_DEMAND]);
    let published = wait_for("the slices", || host.devices(), Option::is_some);
    ask_for_reset(&host, "gpu-0");
    host.wait_for_event("cannot restore the partitions and settings of gpu-0");
    let ((other, kubelet), claim) = (host.start(&[ON_DEMAND]), host.claim("a", &[&small(0)]));
    assert_has(kubelet.prepare(&claim).unwrap_err(), "its GPU is being reset");

    other.while_stopped(|| {
        host.sim().repair().unwrap();
        wait_for("the partition", || host.devices(), |now| *now == published);
        host.sim().fail("nvmlSystemGetCudaDriverVersion", Effect::Hang, None).unwrap();
    });
    assert_has(kubelet.prepare(&claim).unwrap_err(), "its GPU is being reset");
    host.sim().repair().unwrap();
    wait_for("the prepare", || kubelet.prepare(&claim), Result::is_ok).unwrap();
}
