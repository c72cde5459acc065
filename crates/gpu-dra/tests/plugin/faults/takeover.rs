//! A node on which the Go driver has prepared claims.

use std::fs;
use std::os::unix::net::UnixListener;

use serde_json::json;
use testkit::{GoClaim, GoDriver, Host, assert_has, names_in, probe, wait_for, wait_until};

use crate::mig::{ON_DEMAND, mig_mode, own_nodes, partitions, small, wait_for_count};
use crate::{NOTHING, each, host_with};

/// What the kubelet has kept of a claim.
fn as_prepared(claim: &GoClaim) -> Vec<testkit::Device> {
    vec![testkit::Device { cdi_ids: vec![claim.cdi_id.clone()], ..Default::default() }]
}

fn leave(host: &Host, claims: &[&GoClaim]) {
    GoDriver::new(host.sim().state().unwrap().boot_id, claims).write(&host.state(""), &host.path("cdi"));
}

#[test]
fn it_waits_alive_and_unregistered_while_the_go_driver_runs() {
    let host = host_with("h100", 1);
    leave(&host, &[]);
    let go_driver = UnixListener::bind(host.state("dra.sock")).unwrap();
    let mut plugin = host.launch(&["--healthcheck-port=0"]);
    host.wait_for_event("the Go driver is still running on this node");
    let port = plugin.port("probes");
    assert_eq!((probe(port, "liveness"), probe(port, "readiness")), (true, false));
    assert_eq!((names_in(host.path("registry")).len(), host.devices()), (0, None));

    drop(go_driver);
    plugin.wait_for_socket();
    plugin.register();
    host.wait_for_devices(&["gpu-0"]);
    assert!(fs::File::open(host.state("pu.lock")).unwrap().try_lock().is_err(), "it could prepare again");
}

#[test]
fn whole_gpus_and_partitions_keep_their_ids_and_are_released_at_the_end() {
    for on_demand in [true, false] {
        let host = host_with("h100", 2);
        host.sim().partition(0, "1g.10gb@6").unwrap();
        let (whole, part) = (host.claim("whole", &["gpu-1"]), host.claim("part", &[&small(6)]));
        let theirs = [
            GoClaim::gpu(&whole.uid, "gpu-1", &host.uuid(1)),
            GoClaim::mig(&part.uid, &small(6), &host.uuid(0)),
        ];
        leave(&host, &theirs.each_ref());
        let flags = [format!("--feature-gates=DynamicMIG={on_demand}")];
        let (plugin, kubelet) = host.start(&[&flags[0]]);

        let [of_whole, of_part] = theirs
            .each_ref()
            .map(|claim| wait_for("the spec", || host.edits(&as_prepared(claim)), Option::is_some).unwrap());
        assert_eq!(
            own_nodes(&of_whole),
            ["/dev/dri/card2 226:2", "/dev/dri/renderD129 226:129", "/dev/nvidia1 195:1"]
        );
        let capabilities =
            ["/dev/nvidia-caps/nvidia-cap120 510:120", "/dev/nvidia-caps/nvidia-cap121 510:121"];
        assert_eq!(own_nodes(&of_part), [&capabilities[..], &["/dev/nvidia0 195:0"]].concat());
        assert_eq!(each(&of_whole["mounts"], "containerPath"), ["/.gpu-dra/driver"]);
        wait_until("the old specs' removal", || {
            !names_in(host.path("cdi")).iter().any(|name| name.ends_with(".yaml"))
        });
        assert_has(
            kubelet.prepare(&host.claim("rival", &["gpu-1"])).unwrap_err(),
            "held by claim with UID uid-whole",
        );
        assert_eq!(kubelet.prepare(&part).unwrap()[0].cdi_ids, [theirs[1].cdi_id.clone()]);

        kubelet.unprepare(&part).unwrap();
        assert_eq!((partitions(&host, 0).is_empty(), mig_mode(&host, 0).0), (on_demand, !on_demand));
        drop(plugin);
        let (plugin, kubelet) = host.start(&[&flags[0]]);
        kubelet.unprepare(&whole).unwrap();
        assert_eq!(host.claim_files(), NOTHING, "an ended claim is not adopted again");

        drop(plugin);
        let _running = host.start(&[&flags[0]]);
        wait_until("the checkpoint's removal", || !host.state("checkpoint.json").exists());
    }
}

#[test]
fn a_gpu_under_an_mps_claim_is_withheld_and_its_spec_untouched() {
    let host = host_with("h100", 2);
    let mps = host.claim("mps", &["gpu-0"]);
    let mut theirs = GoClaim::gpu(&mps.uid, "gpu-0", &host.uuid(0));
    theirs.entry["preparedDevices"][0]["configState"] = json!({"mpsControlDaemonID": "uid-mps-1a2b3"});
    leave(&host, &[&theirs]);
    let (_plugin, kubelet) = host.start(&[]);

    host.wait_for_devices(&["gpu-1"]);
    host.wait_for_event("uses MPS");
    assert_eq!(kubelet.prepare(&mps).unwrap()[0].cdi_ids, [theirs.cdi_id]);
    assert_eq!(names_in(host.path("cdi")).iter().filter(|name| name.ends_with(".yaml")).count(), 1);
    kubelet.unprepare(&mps).unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn an_older_releases_names_and_base_ids_still_resolve_and_its_partition_is_not_published_twice() {
    let host = host_with("a100", 1);
    host.sim().partition(0, "1g.5gb@0 1g.5gb@6").unwrap();
    let uuid = gpu_sim::model::mig::uuid(&host.uuid(0), 13, 0);
    let claim = host.claim("old", &["gpu-0-mig-19-6-1"]);
    let mut theirs = GoClaim::mig(&claim.uid, "gpu-0-mig-19-6-1", "");
    theirs.cdi_id = "k8s.gpu.nvidia.com/device=gpu-0-mig-19-6-1".into();
    let device = json!({"DeviceName": "gpu-0-mig-19-6-1", "CDIDeviceIDs": [theirs.cdi_id]});
    theirs.entry["preparedDevices"][0]["devices"][0]["mig"] =
        json!({"info": {"uuid": uuid}, "device": device});
    testkit::write(
        host.state("checkpoint.json"),
        json!({"checksum": 1, "v1": {"preparedClaims": {&claim.uid: theirs.entry}}}).to_string(),
    );
    let (_plugin, kubelet) = host.start(&[]);

    host.wait_for_devices(&["gpu-0-mig-1g5gb-19-0"]);
    assert!(
        own_nodes(&host.edits(&as_prepared(&theirs)).unwrap())
            .contains(&"/dev/nvidia-caps/nvidia-cap121 510:121".into())
    );
    assert_eq!(kubelet.prepare(&claim).unwrap()[0].cdi_ids, [theirs.cdi_id]);
    kubelet.unprepare(&claim).unwrap();
    wait_for_count(&host, 2);
}

#[test]
fn a_claim_that_ends_before_the_driver_answers_and_an_unfinished_prepare_leave_no_partition() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@6 1g.10gb@5:").unwrap();
    let (ended, unfinished) = (host.claim("ended", &[&small(6)]), host.claim("unfinished", &[&small(5)]));
    let mut theirs = [(&ended, 6), (&unfinished, 5)]
        .map(|(claim, at)| GoClaim::mig(&claim.uid, &small(at), &host.uuid(0)));
    theirs[1].entry["preparedDevices"].take();
    leave(&host, &theirs.each_ref());
    host.sim().fail("nvmlInit", gpu_sim::Effect::Unknown, None).unwrap();

    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    kubelet.unprepare(&ended).unwrap();
    host.sim().repair().unwrap();
    wait_until("the release", || partitions(&host, 0) == ["1g.10gb@5"]);
    assert!(host.edits(&kubelet.prepare(&unfinished).unwrap()).is_some());
    kubelet.unprepare(&unfinished).unwrap();
    wait_until("the end", || host.claim_files().is_empty() && partitions(&host, 0).is_empty());
}

#[test]
fn after_a_reboot_an_adopted_claim_is_made_again_under_the_same_id() {
    let host = host_with("h100", 1);
    let claim = host.claim("a", &[&small(6)]);
    let theirs = GoClaim::mig(&claim.uid, &small(6), &host.uuid(0));
    leave(&host, &[&theirs]);
    host.sim().reboot().unwrap();
    fs::remove_dir_all(host.path("cdi")).unwrap();

    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let devices = kubelet.prepare(&claim).unwrap();
    assert_eq!(
        (&devices[0].cdi_ids[..], own_nodes(&host.edits(&devices).unwrap()).len()),
        (&[theirs.cdi_id][..], 3)
    );
}

#[test]
fn a_damaged_checkpoint_is_reported_and_the_node_is_served() {
    let host = host_with("h100", 1);
    testkit::write(host.state("checkpoint.json"), "{\"checksum\":12");
    let _running = host.start(&[]);
    host.wait_for_event("the Go driver's checkpoint is damaged");
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn a_running_pods_partition_is_not_given_to_an_unfinished_claim_for_the_same() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@6").unwrap();
    let claims = ["a-unfinished", "b-running"].map(|name| host.claim(name, &[&small(6)]));
    let mut theirs = claims.each_ref().map(|claim| GoClaim::mig(&claim.uid, &small(6), &host.uuid(0)));
    theirs[0].entry["preparedDevices"].take();
    leave(&host, &theirs.each_ref());

    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    kubelet.unprepare(&claims[0]).unwrap();
    assert_eq!(partitions(&host, 0), ["1g.10gb@6"]);
    wait_until("the spec", || host.edits(&as_prepared(&theirs[1])).is_some());
}

#[test]
fn a_partition_whose_gpu_was_unseen_at_the_takeover_is_adopted_later() {
    let host = host_with("h100", 2);
    host.sim().partition(0, "1g.10gb@6").unwrap();
    let claim = host.claim("a", &[&small(6)]);
    leave(&host, &[&GoClaim::mig(&claim.uid, &small(6), &host.uuid(0))]);
    host.annotate(json!({"gpu.nvidia.com/exclude": "0000:1a:00.0"}));
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    host.wait_for_event("a device that this node does not show");

    host.annotate(json!({}));
    wait_for_count(&host, 52);
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(partitions(&host, 0), NOTHING);
}

#[test]
fn a_time_slice_that_the_go_driver_has_set_is_reset_at_the_end_also_where_it_kept_no_note() {
    let host = host_with("h100", 2);
    let claims = [host.claim("noted", &["gpu-0"]), host.claim("older", &["gpu-1"])];
    let mut theirs = [0, 1].map(|at| GoClaim::gpu(&claims[at].uid, &format!("gpu-{at}"), &host.uuid(at)));
    theirs[0].entry["preparedDevices"][0]["configState"] = json!({"timeSliceApplied": true});
    let opaque = json!({"driver": "gpu.nvidia.com", "parameters": {"sharing": {"strategy": "TimeSlicing"}}});
    theirs[1].entry["status"]["allocation"]["devices"]["config"] =
        json!([{"source": "FromClaim", "opaque": opaque}]);
    leave(&host, &theirs.each_ref());
    (0..2).for_each(|gpu| host.sim().set_time_slice(gpu, "long").unwrap());

    let (_plugin, kubelet) = host.start(&[]);
    let are_default = || [0, 1].map(|gpu| host.sim().settings(gpu).unwrap() == Default::default());
    kubelet.unprepare(&claims[0]).unwrap();
    assert_eq!(are_default(), [true, false]);
    kubelet.unprepare(&claims[1]).unwrap();
    assert_eq!(are_default(), [true, true]);
}
