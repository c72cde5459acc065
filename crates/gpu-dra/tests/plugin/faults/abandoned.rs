//! Claims that block another claim, and claims that the kubelet never unprepares.

use std::time::Duration;

use serde_json::json;
use testkit::{Availability, Host, assert_has, wait_until};

use crate::mig::{ON_DEMAND, mig_mode, partitions, small};
use crate::{NOTHING, host_with};

const WAITING: &str = "--device-wait-time=40";

fn reads_of(host: &Host, claim: &str) -> usize {
    host.api.requests().iter().filter(|request| request.ends_with(&format!("resourceclaims/{claim}"))).count()
}

#[test]
fn a_claim_that_went_while_the_plugin_was_down_is_released_unasked() {
    let host = host_with("h100", 2);
    let (plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claims =
        [("deleted", &*small(0)), ("recreated", &small(1)), ("deallocated", &small(2)), ("kept", "gpu-1")];
    let [deleted, recreated, deallocated, _] = claims.map(|(name, device)| {
        let claim = host.claim(name, &[device]);
        kubelet.prepare(&claim).map(|_| claim).unwrap()
    });
    drop(plugin);
    host.delete_claim(&deleted);
    host.edit_claim(&recreated, |claim| claim["metadata"]["uid"] = "another".into());
    host.edit_claim(&deallocated, |claim| claim["status"] = json!({}));

    let _running = host.start(&[ON_DEMAND]);
    wait_until("the releases", || host.claim_files().iter().all(|file| file.contains("uid-kept")));
    assert_eq!(
        (partitions(&host, 0).len(), mig_mode(&host, 0), host.claim_files().len()),
        (0, (false, false), 3)
    );
    host.wait_for_event("claim default/deleted (UID uid-deleted) is gone and its containers have stopped");
}

#[test]
fn a_prepare_waits_in_the_call_until_the_old_holders_containers_have_stopped() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[WAITING]);
    let (old, new) = (host.claim("old", &["gpu-0"]), host.claim("new", &["gpu-0"]));
    let (pod, devices) = (host.run_pod(&old), kubelet.prepare(&old).unwrap());
    host.delete_claim(&old);

    std::thread::scope(|scope| {
        let prepare = scope.spawn(|| kubelet.prepare(&new));
        kubelet.prepare(&crate::admin_claim(&host, "admin", "gpu-0")).unwrap();
        std::thread::sleep(Duration::from_secs(2));
        assert!(!prepare.is_finished() && host.edits(&devices).is_some());
        drop(pod);
        prepare.join().unwrap().unwrap();
    });
    assert!(host.edits(&devices).is_none());
    kubelet.unprepare(&old).unwrap();
    assert!(host.claim_files().contains(&"uid-new".into()), "the late unprepare must not free the GPU");
}

#[test]
fn an_unprepare_that_comes_before_the_containers_have_stopped_frees_nothing_until_they_have() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let (old, new) = (host.claim("old", &["gpu-0"]), host.claim("new", &["gpu-0"]));
    let pod = host.run_pod(&old);
    kubelet.prepare(&old).and_then(|_| kubelet.unprepare(&old)).unwrap();

    host.wait_for_event("its containers are still running");
    host.wait_for_devices(&["gpu-1"]);
    assert_has(kubelet.prepare(&new).unwrap_err(), "held by claim default/old");
    drop(pod);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    kubelet.prepare(&new).unwrap();
}

#[test]
fn a_waiting_prepare_goes_on_at_the_holders_unprepare_and_ends_at_its_own() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[WAITING]);
    let [holder, cancelled, next] = ["holder", "cancelled", "next"].map(|name| host.claim(name, &["gpu-0"]));
    kubelet.prepare(&holder).unwrap();
    std::thread::scope(|scope| {
        let [first, second] = [&cancelled, &next].map(|claim| scope.spawn(|| kubelet.prepare(claim)));
        wait_until("both calls", || reads_of(&host, "cancelled") > 0 && reads_of(&host, "next") > 0);
        kubelet.unprepare(&cancelled).unwrap();
        assert_has(first.join().unwrap().unwrap_err(), "unprepared meanwhile");
        kubelet.unprepare(&holder).unwrap();
        second.join().unwrap().unwrap();
    });
    kubelet.unprepare(&next).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn an_api_server_that_does_not_answer_for_the_claim_never_counts_as_gone() {
    for outage in [Availability::Down, Availability::Stalled, Availability::Starting] {
        let host = host_with("h100", 1);
        let (plugin, kubelet) = host.start(&[]);
        let claim = host.claim("a", &["gpu-0"]);
        let devices = kubelet.prepare(&claim).unwrap();
        drop(plugin);
        host.delete_claim(&claim);
        host.api.set(outage);

        let reads = reads_of(&host, "a");
        let _running = host.start(&["--kube-api-timeout=1"]);
        wait_until("the question", || reads_of(&host, "a") > reads);
        std::thread::sleep(Duration::from_secs(3));
        assert!(host.edits(&devices).is_some(), "{outage:?}");
    }
}

#[test]
fn a_later_pod_of_a_shared_claim_keeps_it_though_only_the_kubelet_knows_that_pod() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let (shared, next) = (host.claim("shared", &["gpu-0"]), host.claim("next", &["gpu-0"]));
    let (first, second) = (host.run_pod(&shared), host.start_process());
    kubelet.prepare(&shared).unwrap();
    host.give_to_later_pod(&shared, &[&second]);

    host.delete_claim(&shared);
    drop(first);
    assert_has(kubelet.prepare(&next).unwrap_err(), "held by claim default/shared");
    drop(second);
    testkit::wait_for("the prepare", || kubelet.prepare(&next), Result::is_ok).unwrap();
}

#[test]
fn a_claim_that_is_reserved_for_a_pod_group_is_kept_while_its_containers_run() {
    let host = host_with("h100", 1);
    let ((_plugin, kubelet), claim) = (host.start(&[]), host.claim("a", &["gpu-0"]));
    let group =
        json!({"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "job", "uid": "group"});
    host.edit_claim(&claim, |object| object["status"]["reservedFor"] = json!([group]));
    let pod = host.start_process();
    host.give_to_later_pod(&claim, &[&pod]);
    kubelet.prepare(&claim).unwrap();
    kubelet.unprepare(&claim).unwrap();
    // The kubelet now forgets the claim, and the scheduler gives its GPU to another.
    let next = host.claim("next", &["gpu-0"]);
    host.give_to_later_pod(&next, &[&host.start_process()]);
    assert_has(kubelet.prepare(&next).unwrap_err(), "held by claim default/a");
    drop(pod);
    wait_until("the release", || host.claim_files().is_empty());
}

#[test]
fn the_pods_cgroup_tells_whether_it_runs_and_no_process_is_read_once_that_is_empty() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let [running, ended] = [0, 1].map(|gpu| host.claim(&format!("claim-{gpu}"), &[&format!("gpu-{gpu}")]));
    let events = [(&running, 1), (&ended, 0)].map(|(claim, populated)| {
        let events =
            host.path(format!("host/sys/fs/cgroup/kubepods/pod{}/cgroup.events", host.run_pod(claim).uid));
        testkit::write(&events, format!("populated {populated}\n"));
        kubelet.prepare(claim).map(|_| events).unwrap()
    });
    testkit::write(host.path("host/sys/fs/cgroup/cgroup.controllers"), "");
    // Reading this process would fail, which keeps any claim.
    std::fs::create_dir_all(host.path("host/proc/1/cgroup")).unwrap();

    kubelet.unprepare(&running).and_then(|()| kubelet.unprepare(&ended)).unwrap();
    host.wait_for_event("the cgroup of the pod with UID");
    assert_eq!(testkit::names_in(host.state("claims")), ["uid-claim-0.json"]);
    testkit::write(&events[0], "populated 0\n");
    wait_until("the release", || host.claim_files().is_empty());
}
