//! XIDs, lost GPUs and hung calls.

use std::fs::{self, File};
use std::time::Duration;

use gpu_sim::Effect;
use serde_json::json;
use testkit::{Availability, Host, assert_has, result, wait_for, wait_until};

use super::{METRICS, taints, wait_for_taints};
use crate::host_with;
use crate::mig::{ON_DEMAND, small, wait_for_count};
use crate::repair::host_with_driver_550;

fn watches(plugin: &testkit::Plugin) -> usize {
    plugin.log().matches("watching the GPUs").count()
}

#[test]
fn an_xid_taints_its_gpu_alone_and_reaches_the_kubelet_an_event_and_a_metric() {
    let host = host_with("h100", 2);
    let (plugin, kubelet) = host.start(&[METRICS, crate::TENANT_LABELS]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    let claim = host.claim("a", &["gpu-1"]);
    let (_pod, devices) = (host.run_pod(&claim), kubelet.prepare(&claim).unwrap());

    host.sim().xid(1, 48).unwrap();
    wait_for_taints(&host, &["gpu-1 xid=48"]);
    host.wait_for_event("gpu-1 is unschedulable: XID 48 (double-bit ECC error)");
    for version in ["v1alpha1", "v1"] {
        let health = wait_for(
            "the report",
            || kubelet.health(version),
            |health| health["gpu-1"].starts_with("Unhealthy"),
        );
        assert_eq!(
            [&health["gpu-0"], &health["gpu-1"]],
            ["Healthy", "Unhealthy: XID 48 (double-bit ECC error)"]
        );
    }
    let gpu = format!(r#"gpu="gpu-1",uuid="{}""#, host.uuid(1));
    plugin.wait_for_metric(&format!(r#"nvidia_dra_gpu_faults{{{gpu},cause="xid",xid="48"}} 1"#));
    plugin.wait_for_metric(&format!("nvidia_dra_gpu_healthy{{{gpu}}} 0"));
    plugin.wait_for_metric(
        r#"nvidia_dra_unhealthy_device_holders{device="gpu-1",namespace="default",claim="a",pod="a-pod"} 1"#,
    );
    assert!(host.edits(&devices).is_some(), "the claim keeps it");
}

#[test]
fn the_usual_xids_count_and_any_other_only_raises_an_event() {
    let counted = [48, 64, 74, 79, 95, 119, 120, 140];
    let host = host_with("l4", 9);
    let (plugin, _) = host.start(&[METRICS]);
    wait_for_count(&host, 9);
    [13, 31, 63, 94, 94].into_iter().for_each(|code| host.sim().xid(8, code).unwrap());
    counted.iter().enumerate().for_each(|(gpu, code)| host.sim().xid(gpu, *code).unwrap());
    // A harmless XID must not clear a fatal one.
    host.sim().xid(0, 43).unwrap();

    host.wait_for_event("gpu-0 reported XID 43, and stays schedulable");
    let expected: Vec<_> =
        counted.iter().enumerate().map(|(gpu, code)| format!("gpu-{gpu} xid={code}")).collect();
    wait_for_taints(&host, &expected.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(plugin.log().matches("gpu-8 reported XID 94").count(), 1);
    plugin.wait_for_metric(&format!(
        r#"nvidia_dra_xid_errors_total{{gpu="gpu-8",uuid="{}",xid="94"}} 2"#,
        host.uuid(8)
    ));
}

#[test]
fn the_list_of_xids_is_the_operators() {
    let host = host_with("l4", 3);
    let running = host.start(&["--unhealthy-xids=94, 48", "--additional-xids-to-ignore=48;154"]);
    wait_for_count(&host, 3);
    [48, 79, 94].into_iter().enumerate().for_each(|(gpu, code)| host.sim().xid(gpu, code).unwrap());
    wait_for_taints(&host, &["gpu-2 xid=94"]);

    drop(running);
    host.sim().repair().unwrap();
    let _running = host.start(&[]);
    wait_for_taints(&host, &[]);
}

#[test]
fn where_the_cluster_has_no_taints_an_unhealthy_gpu_is_left_out_and_never_shown_healthy() {
    let host = host_with("h100", 2);
    host.api.admit_with(|object| {
        for device in object.pointer_mut("/spec/devices").and_then(|d| d.as_array_mut()).into_iter().flatten()
        {
            device.as_object_mut().unwrap().remove("taints");
        }
    });
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    host.sim().xid(0, 95).unwrap();
    host.wait_for_devices(&["gpu-1"]);
    assert!(!host.api.requests().iter().any(|request| request.starts_with("DELETE")));
}

#[test]
fn an_xid_in_a_partition_costs_only_what_overlaps_it() {
    let host = host_with("h100", 2);
    host.sim().partition(1, "3g.40gb@0 3g.40gb@4").unwrap();
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    wait_for_count(&host, 28);
    kubelet.prepare(&host.claim("a", &[&small(6)])).unwrap();
    host.sim().xid_in(0, Some(13), 95).unwrap();
    host.sim().xid_in(1, Some(2), 48).unwrap();
    let mut tainted =
        wait_for("the taints", || taints(&host.devices().unwrap_or_default()), |all| all.len() == 7);
    tainted.sort();
    let on_demand = [
        "",
        "-mig-1g10gb-19-6",
        "-mig-1g10gb-me-20-6",
        "-mig-1g20gb-15-6",
        "-mig-3g40gb-9-4",
        "-mig-7g80gb-0-0",
    ];
    let expected = on_demand
        .map(|name| format!("gpu-0{name} xid=95"))
        .into_iter()
        .chain(["gpu-1-mig-3g40gb-9-4 xid=48".into()]);
    assert_eq!(tainted, expected.collect::<Vec<_>>());
    let health =
        wait_for("the report", || kubelet.health("v1"), |health| health[&small(6)].starts_with("Unhealthy"));
    assert_eq!(health[&small(5)], "Healthy");
    kubelet.prepare(&host.claim("b", &[&small(5)])).unwrap();
}

#[test]
fn a_claim_that_lands_on_an_unhealthy_gpu_is_refused_unless_it_asked_for_that() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    host.sim().xid(0, 119).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=119"]);

    let tolerating = |name, toleration| {
        let mut result = result("gpu", "gpu-0");
        result["tolerations"] = json!([toleration]);
        host.claim_with(name, json!({"results": [result]}))
    };
    for refused in [
        host.claim("plain", &["gpu-0"]),
        tolerating("other", json!({"key": "gpu.nvidia.com/xid", "value": "48"})),
    ] {
        assert_has(kubelet.prepare(&refused).unwrap_err(), "gpu-0 has become unhealthy: XID 119");
    }
    kubelet.prepare(&crate::admin_claim(&host, "admin", "gpu-0")).unwrap();
    kubelet
        .prepare(&tolerating("diagnosis", json!({"key": "gpu.nvidia.com/xid", "operator": "Exists"})))
        .unwrap();
}

#[test]
fn an_xid_fault_outlasts_restarts_until_a_reboot_a_reload_or_an_annotation() {
    let remedies: [fn(&Host); 3] = [
        |host| host.sim().reboot().unwrap(),
        |host| {
            wait_until("the worker's end", || host.sim().unload().is_ok());
            host.sim().load().unwrap();
        },
        |host| host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-0, gpu-0@2"})),
    ];
    let try_remedy = |remedy: fn(&Host)| {
        let host = host_with_driver_550(1);
        host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-0"}));
        let running = host.start(&[]);
        host.wait_for_devices(&["gpu-0"]);
        host.sim().xid(0, 120).unwrap();
        wait_for_taints(&host, &["gpu-0 xid=120"]);

        drop(running);
        host.sim().repair().unwrap();
        host.api.wipe_slices();
        let running = host.start(&[]);
        host.wait_for_devices(&["gpu-0"]);
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(taints(&host.devices().unwrap()), ["gpu-0 xid=120"]);

        drop(running);
        remedy(&host);
        let _running = host.start(&[]);
        wait_for_taints(&host, &[]);
        host.wait_for_event("gpu-0 has recovered from this: XID 120");
        host.sim().xid(0, 120).unwrap();
        wait_for_taints(&host, &["gpu-0 xid=120"]);
    };
    std::thread::scope(|scope| {
        remedies.into_iter().for_each(|remedy| drop(scope.spawn(move || try_remedy(remedy))))
    });
}

#[test]
fn the_annotation_that_the_event_gives_works_at_once_but_not_on_a_failed_remap() {
    let host = host_with_driver_550(2);
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    host.sim().remap(1, true).unwrap();
    host.sim().xid(0, 120).and_then(|()| host.sim().xid(1, 64)).unwrap();
    host.wait_for_event("It must be replaced: a row remap has failed");
    let entries = || {
        host.api
            .events()
            .iter()
            .filter_map(|note| Some(note.split_once("gpu.nvidia.com/repaired=")?.1.into()))
            .collect()
    };
    let entries: Vec<String> = wait_for("the Event", entries, |entries: &Vec<_>| entries.len() == 1);

    host.sim().repair().unwrap();
    host.annotate(json!({"gpu.nvidia.com/repaired": format!("{},gpu-1@1", entries[0])}));
    host.wait_for_event("gpu-1 answers, but stays unschedulable: a row remap has failed");
    wait_for_taints(&host, &["gpu-1 xid=64"]);
}

#[test]
fn a_lost_gpu_costs_no_other_and_returns_when_it_answers_with_no_remap_pending() {
    let host = host_with("h100", 4);
    let (plugin, kubelet) = host.start(&[]);
    wait_for_count(&host, 4);
    let held = kubelet.prepare(&host.claim("held", &["gpu-2"])).unwrap();
    host.sim().lose(2).unwrap();
    plugin.wait_for_log("GPU 2 is left out");
    wait_for_taints(&host, &["gpu-2 gpu-lost"]);
    kubelet.prepare(&host.claim("others", &["gpu-0", "gpu-1", "gpu-3"])).unwrap();

    drop(plugin);
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1", "gpu-3"]);
    let health = wait_for("the report", || kubelet.health("v1"), |health| health.contains_key("gpu-3"));
    assert_has(&health["gpu-2"], "Unhealthy: the GPU is lost");
    assert!(host.edits(&held).is_some());

    let reset_in_part =
        |gpu: &mut gpu_sim::Gpu| (gpu.lost, gpu.recovery_action, gpu.remap_pending) = (false, 0, true);
    host.sim().update(|state| reset_in_part(&mut state.gpus[2])).unwrap();
    host.wait_for_event("gpu-2 answers, but stays unschedulable: a row remap is pending");
    wait_for_taints(&host, &["gpu-2 gpu-lost"]);
    host.sim().repair().unwrap();
    wait_for_taints(&host, &[]);
    assert_eq!(host.devices().unwrap().len(), 4);
}

#[test]
fn a_hung_gpu_is_tainted_while_the_others_are_served_and_watched() {
    let host = host_with("h100", 3);
    let (plugin, kubelet) = host.start(&["--nvml-timeout=4", "--healthcheck-port=0"]);
    wait_for_count(&host, 3);
    host.sim().fail("nvmlDeviceGetEccMode", Effect::Hang, Some(0)).unwrap();
    wait_for_taints(&host, &["gpu-0 hung"]);
    host.wait_for_event("gpu-0 is unschedulable: calls to the GPU hang");

    host.sim().xid(2, 74).unwrap();
    wait_for_taints(&host, &["gpu-0 hung", "gpu-2 xid=74"]);
    kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap();
    assert!(testkit::probe(plugin.port("probes"), "readiness"));
    host.sim().update(|state| state.faults.clear()).unwrap();
    wait_for_taints(&host, &["gpu-2 xid=74"]);
}

#[test]
fn when_nvml_fails_after_the_start_nothing_stays_published_until_it_recovers() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    wait_for_count(&host, 2);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    for call in ["nvmlDeviceGetHandleByIndex", "nvmlInit"] {
        host.sim().fail(call, Effect::Unknown, None).unwrap();
    }
    host.wait_for_devices(&[]);
    host.wait_for_event("no GPU is published");
    assert_has(&kubelet.health("v1")["gpu-0"], "Unhealthy");

    host.sim().repair().unwrap();
    wait_for_count(&host, 2);
    wait_for_taints(&host, &[]);
}

#[test]
fn a_fault_during_an_outage_is_published_after_it_and_the_other_pod_knows_it_meanwhile() {
    let host = host_with("h100", 1);
    let _owner = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    let (_other, kubelet) = host.start(&[]);
    host.api.set(Availability::Down);
    host.sim().xid(0, 140).unwrap();
    wait_for(
        "the report",
        || kubelet.health("v1"),
        |health| health.get("gpu-0").is_some_and(|h| h.contains("XID 140")),
    );

    host.api.set(Availability::Up);
    wait_for_taints(&host, &["gpu-0 xid=140"]);
    host.wait_for_event("XID 140");
}

#[test]
fn a_gpu_whose_events_cannot_be_had_stays_published_and_that_is_said() {
    let host = host_with("h100", 2);
    host.sim().fail("nvmlDeviceRegisterEvents", Effect::NotSupported, Some(0)).unwrap();
    let _running = host.start(&[]);
    host.wait_for_event(&format!("XIDs may go unnoticed: {}", host.uuid(0)));
    host.sim().xid(1, 48).unwrap();
    wait_for_taints(&host, &["gpu-1 xid=48"]);
}

#[test]
fn a_watch_that_could_not_subscribe_tries_again() {
    let host = host_with("h100", 1);
    host.sim().fail("nvmlDeviceRegisterEvents", Effect::Unknown, None).unwrap();
    let (plugin, _kubelet) = host.start(&["-v=5"]);
    host.wait_for_event("XIDs may go unnoticed");
    host.sim().repair().unwrap();
    let before = watches(&plugin);
    wait_until("a new watch", || watches(&plugin) > before);
    wait_until("an XID to count", || {
        host.sim().xid(0, 48).unwrap();
        host.devices().is_some_and(|devices| taints(&devices) == ["gpu-0 xid=48"])
    });
}

#[test]
fn a_failed_remap_is_not_taken_for_mended_because_partitions_hide_it() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@0").unwrap();
    let _running = host.start(&[]);
    wait_for_count(&host, 1);
    host.sim().remap(0, true).and_then(|()| host.sim().xid(0, 64)).unwrap();
    wait_for_taints(&host, &[&format!("{} xid=64", small(0))]);
    host.sim().repair().unwrap();
    host.annotate(json!({"gpu.nvidia.com/repaired": "gpu-0"}));
    host.wait_for_event("its row remaps can't be checked while it has partitions");
    assert_eq!(taints(&host.devices().unwrap()).len(), 1);
}

#[test]
fn a_gpu_that_is_lost_while_a_prepare_waits_for_its_lock_fails_that_prepare() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let (claim, lost) = (host.claim("a", &["gpu-0", "gpu-1"]), host.uuid(1));
    // The test holds the second of the two GPU locks, so once the prepare holds the first, it has made its plan.
    let mut locks = [host.uuid(0), lost.clone()].map(|uuid| host.state("holders").join(uuid));
    locks.sort();
    let [first, second] =
        locks.map(|lock| fs::create_dir_all(&lock).and_then(|()| File::open(lock)).unwrap());
    second.lock().unwrap();
    std::thread::scope(|scope| {
        let prepare = scope.spawn(|| kubelet.prepare(&claim));
        wait_until("the plan", || first.try_lock().is_err() || first.unlock().is_err());
        host.sim().lose(1).unwrap();
        wait_until("the new base spec", || !host.specs()[0].to_string().contains(&lost));
        drop(second);
        assert_has(prepare.join().unwrap().unwrap_err(), "the node no longer shows gpu-1");
    });
}

#[test]
fn a_gpu_that_nothing_checks_is_not_reported_as_healthy() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&["--feature-gates=NVMLDeviceHealthCheck=false"]);
    let health = wait_for("the report", || kubelet.health("v1"), |health| health.contains_key("gpu-0"));
    assert_eq!(health["gpu-0"], "Unknown: health checks are off");
}
