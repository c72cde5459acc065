//! A driver that is hung, gone or being swapped, and GPUs that are needed elsewhere.

use std::fs;
use std::time::Duration;

use gpu_sim::Effect;
use gpu_sim::model::state::OPENED;
use serde_json::json;
use testkit::{Availability, assert_has, names_in, probe, wait_for, wait_until};

use crate::mig::{ON_DEMAND, mig_mode, partitions, small, wait_for_count};
use crate::{NOTHING, host_with};

#[test]
fn with_nvml_hung_a_new_plugin_registers_and_unprepares_and_undoes_when_it_answers() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[ON_DEMAND]);
    let (part, other) = (host.claim("part", &[&small(0)]), host.claim("other", &[&small(4)]));
    kubelet.prepare(&part).and_then(|_| kubelet.prepare(&other)).unwrap();
    drop(plugin);

    host.sim().fail("nvmlInit", Effect::Hang, None).unwrap();
    let (plugin, kubelet) = host.start(&[ON_DEMAND, "--healthcheck-port=0"]);
    assert!(probe(plugin.port("probes"), "readiness"));
    host.delete_claim(&part);
    kubelet.unprepare(&part).unwrap();
    assert_eq!(partitions(&host, 0).len(), 2);

    // The pending release is stored on disk, so another plugin process can finish it when the driver returns.
    drop(plugin);
    wait_until("the worker's end", || fs::File::open(host.state("locks/nvml")).unwrap().try_lock().is_ok());
    host.sim().repair().unwrap();
    let _running = host.start(&[ON_DEMAND]);
    wait_until("the release", || host.claim_files().iter().all(|file| file.contains("other")));
    assert_eq!(partitions(&host, 0), ["1g.10gb@4"]);
}

#[test]
fn an_unprepare_does_not_wait_for_a_prepare_that_hangs_and_nothing_is_left_of_either() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND, "--nvml-timeout=60"]);
    let claim = host.claim("a", &[&small(0)]);
    host.sim().fail("nvmlGpuInstanceCreateComputeInstance", Effect::Hang, None).unwrap();
    std::thread::scope(|scope| {
        let prepare = scope.spawn(|| kubelet.prepare(&claim));
        wait_until("the call", || partitions(&host, 0).len() == 1);
        kubelet.unprepare(&claim).unwrap();
        prepare.join().unwrap().unwrap_err();
    });
    host.sim().repair().unwrap();
    wait_until("the release", || host.claim_files().is_empty());
    assert_eq!((partitions(&host, 0).len(), mig_mode(&host, 0)), (0, (false, false)));
}

#[test]
fn after_a_reboot_with_no_driver_a_claim_is_unprepared_without_reading_it() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claim = host.claim("a", &[&small(0)]);
    kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().reboot().unwrap();
    wait_until("the worker's end", || host.sim().unload().is_ok());
    fs::remove_dir_all(host.path("root/usr")).unwrap();
    host.api.set(Availability::Down);

    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn for_a_swap_the_plugin_withdraws_lets_go_lists_the_holders_and_still_unprepares() {
    let triggers = [
        (json!({"gpu.nvidia.com/maintenance": "true"}), json!({})),
        (json!({}), json!({"nvidia.com/gpu-driver-upgrade-state": "drain-required"})),
    ];
    let swap = |(annotations, labels)| {
        let host = host_with("h100", 1);
        let (_plugin, kubelet) = host.start(&[ON_DEMAND, "--gpu-clique-label-enabled=false"]);
        let claim = host.claim("a", &[&small(0)]);
        kubelet.prepare(&claim).unwrap();
        let monitoring = host.start_process();
        testkit::write(monitoring.process.join("comm"), "dcgm-exporter\n");
        testkit::link(monitoring.process.join("fd/7"), "/dev/nvidiactl");
        wait_until("the plugin's watch", || {
            fs::File::open(host.path("root/gpu-sim/clients")).unwrap().try_lock().is_err()
        });

        host.annotate(annotations);
        host.label(labels);
        host.wait_for_devices(&[]);
        host.wait_for_event(&format!(
            "(\"dcgm-exporter\") in the pod with UID {} has the driver open",
            monitoring.uid
        ));
        host.wait_for_event("claim default/a (UID uid-a) is still prepared");
        assert_has(&kubelet.health("v1")[&small(0)], "Unknown: it is in maintenance");
        assert_has(kubelet.prepare(&host.claim("late", &[&small(1)])).unwrap_err(), "it is in maintenance");
        kubelet.unprepare(&claim).unwrap();
        drop(monitoring);
        host.wait_for_event("nothing holds the driver any more");
        wait_until("the unload", || host.sim().unload().is_ok());

        host.sim().install(&"590.48.01".parse().unwrap()).and_then(|()| host.sim().load()).unwrap();
        host.annotate(json!({}));
        assert_eq!(wait_for_count(&host, 26)[0]["attributes"]["driverVersion"]["version"], "590.48.1");
        assert_eq!(host.claim_files(), NOTHING);
    };
    std::thread::scope(|scope| {
        triggers.into_iter().for_each(|trigger| drop(scope.spawn(move || swap(trigger))))
    });
}

#[test]
fn maintenance_holds_through_a_restart_without_the_api_server() {
    let host = host_with("h100", 1);
    host.annotate(json!({"gpu.nvidia.com/maintenance": ""}));
    let running = host.start(&[]);
    host.wait_for_devices(&[]);
    drop(running);

    host.api.set(Availability::Down);
    let (_plugin, kubelet) = host.start(&["--kube-api-timeout=1"]);
    assert_has(kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap_err(), "it is in maintenance");
    assert_eq!(names_in(host.path("root").join(OPENED)), NOTHING);
}

#[test]
fn excluded_gpus_are_left_out_and_unopened_and_no_other_claim_is_disturbed() {
    let host = host_with("h100", 4);
    let list = format!("{}, 00000000:22:00.0 GPU-typo", host.uuid(0));
    host.annotate(json!({"gpu.nvidia.com/exclude": list}));
    let (plugin, kubelet) = host.start(&[ON_DEMAND, "-v=5"]);
    let whole = |devices: Vec<serde_json::Value>| -> Vec<_> {
        devices
            .iter()
            .map(|device| device["name"].as_str().unwrap().to_owned())
            .filter(|name| name.len() == 5)
            .collect()
    };
    assert_eq!(whole(wait_for_count(&host, 52)), ["gpu-1", "gpu-3"]);
    host.wait_for_event("gpu.nvidia.com/exclude has \"GPU-typo\"");
    let devices = kubelet.prepare(&host.claim("a", &["gpu-3-mig-1g10gb-19-0"])).unwrap();
    let (edits, opened) = (host.edits(&devices), host.path("root").join(OPENED));
    assert_eq!(names_in(&opened), ["1", "3"]);

    let watches = || plugin.log().matches("watching the GPUs gpus=1").count();
    host.annotate(json!({"gpu.nvidia.com/exclude": format!("{list} {}", host.uuid(1))}));
    assert_eq!(whole(wait_for_count(&host, 26)), ["gpu-3"]);
    wait_for("the narrower watch", watches, |count| *count > 0);
    fs::remove_dir_all(&opened).unwrap();
    host.sim().xid(3, 48).unwrap();
    host.wait_for_event("gpu-3 is unschedulable");
    std::thread::sleep(Duration::from_secs(2));
    let nodes = |edits: Option<serde_json::Value>| edits.unwrap()["deviceNodes"].take();
    assert_eq!((names_in(&opened), nodes(host.edits(&devices))), (vec!["3".into()], nodes(edits)));

    host.annotate(json!({}));
    wait_for_count(&host, 104);
}

#[test]
fn the_last_plugin_to_stop_warns_of_the_claims_that_are_held() {
    let host = host_with("h100", 1);
    let [(old, kubelet), (new, _)] = [(); 2].map(|()| host.start(&[]));
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    let warnings =
        || host.api.events().iter().filter(|note| note.contains("stops while 1 claims are prepared")).count();
    old.terminate();
    assert_eq!(warnings(), 0);
    new.terminate();
    assert_eq!(warnings(), 1);
}

#[test]
fn a_reloaded_driver_gets_the_partitions_and_settings_of_the_claims_that_are_still_prepared() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let (part, sliced) = (host.claim("part", &[&small(2)]), host.claim("sliced", &["gpu-1"]));
    super::ask_for_long_time_slices(&host, &sliced);
    let devices =
        kubelet.prepare(&part).and_then(|devices| kubelet.prepare(&sliced).and(Ok(devices))).unwrap();
    let time_slice = || host.sim().settings(1).unwrap().time_slice;
    let long = time_slice();

    host.annotate(json!({"gpu.nvidia.com/maintenance": "true"}));
    host.wait_for_devices(&[]);
    wait_until("the unload", || host.sim().unload().is_ok());
    host.sim().load().unwrap();
    fs::remove_file(host.path("cdi/k8s.gpu.nvidia.com-claim_uid-part.json")).unwrap();
    assert!(partitions(&host, 0).is_empty() && time_slice() != long);
    host.annotate(json!({}));

    wait_until("the set-up", || partitions(&host, 0) == ["1g.10gb@2"] && time_slice() == long);
    wait_until("the spec", || host.edits(&devices).is_some());
    kubelet.unprepare(&part).and_then(|()| kubelet.unprepare(&sliced)).unwrap();
    assert!(partitions(&host, 0).is_empty() && time_slice() != long);
}
