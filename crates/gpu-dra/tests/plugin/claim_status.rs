//! What a claim's status says of its prepared devices.

use serde_json::{Value, json};
use testkit::{Availability, Host, NODE, result, wait_for, wait_until};

use crate::host_with;
use crate::mig::{ON_DEMAND, first_uuid, small};

const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";

fn wait_for_status(host: &Host, claim: &str) -> Value {
    let path = format!("{CLAIMS}/{claim}");
    wait_for("the status", || host.api.get(&path).unwrap()["status"]["devices"].take(), Value::is_array)
}

fn attempts(host: &Host) -> usize {
    host.api.requests().iter().filter(|request| request.ends_with("/status")).count()
}

#[test]
fn each_device_has_its_uuid_once_and_a_made_partition_its_parents_too() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let mut watcher = result("watch", "gpu-1");
    watcher["adminAccess"] = true.into();
    let results = [result("part", &small(0)), result("whole", "gpu-1"), watcher];
    kubelet.prepare(&host.claim_with("a", json!({"results": results}))).unwrap();

    let entry = |device: &str, data| json!({"driver": "gpu.nvidia.com", "pool": NODE, "device": device, "data": data});
    let expected = json!([
        entry(&small(0), json!({"uuid": first_uuid(&host, 0), "parentUUID": host.uuid(0)})),
        entry("gpu-1", json!({"uuid": host.uuid(1)})),
    ]);
    assert_eq!(wait_for_status(&host, "a"), expected);
}

#[test]
fn another_drivers_entry_stays_and_an_unchanged_status_is_not_written_again() {
    let host = host_with("l4", 1);
    let (plugin, kubelet) = host.start(&[]);
    let (claim, foreign) = (
        host.claim("a", &["gpu-0"]),
        json!({"driver": "nic", "pool": "p", "device": "d", "networkData": {"later": 1}}),
    );
    let stale = json!({"driver": "gpu.nvidia.com", "pool": NODE, "device": "gpu-0", "data": {"uuid": "old"}});
    host.edit_claim(&claim, |claim| claim["status"]["devices"] = json!([stale, foreign]));
    kubelet.prepare(&claim).unwrap();
    let entries = wait_for("the write", || wait_for_status(&host, "a"), |entries| entries[0] == foreign);
    assert_eq!((&entries[1]["data"]["uuid"], entries.get(2)), (&json!(host.uuid(0)), None));

    drop(plugin);
    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&claim).and_then(|_| kubelet.prepare(&crate::admin_claim(&host, "b", "gpu-0"))).unwrap();
    wait_for_status(&host, "b");
    assert_eq!(attempts(&host), 2);
}

#[test]
fn no_prepare_waits_for_a_write_and_a_failed_one_is_made_up_for() {
    let host = host_with("l4", 2);
    let (plugin, kubelet) = host.start(&["--kube-api-timeout=40"]);
    host.api.set_for_status(Availability::Stalled);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    wait_until("the write", || attempts(&host) > 0);
    kubelet.prepare(&host.claim("b", &["gpu-1"])).unwrap();

    // The next plugin instance finds the pending status writes in the records.
    drop(plugin);
    host.api.set_for_status(Availability::Starting);
    let (before, _running) = (attempts(&host), host.start(&[]));
    wait_until("a third try", || attempts(&host) >= before + 3);
    host.api.set_for_status(Availability::Up);
    for (gpu, claim) in ["a", "b"].into_iter().enumerate() {
        assert_eq!(wait_for_status(&host, claim)[0]["data"]["uuid"], host.uuid(gpu));
    }
}

#[test]
fn a_claim_whose_write_always_fails_holds_up_no_other() {
    let host = host_with("l4", 2);
    let (plugin, kubelet) = host.start(&[]);
    host.api.break_path(&format!("{CLAIMS}/a/status"), 500);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    kubelet.prepare(&host.claim("b", &["gpu-1"])).unwrap();
    assert_eq!(wait_for_status(&host, "b")[0]["data"]["uuid"], host.uuid(1));
    plugin.wait_for_log("cannot write the devices' UUIDs into claims' status");

    host.api.break_path("", 500);
    assert_eq!(wait_for_status(&host, "a")[0]["data"]["uuid"], host.uuid(0));
}

#[test]
fn a_refusal_is_reported_although_an_outage_came_first() {
    let host = host_with("l4", 1);
    let (plugin, kubelet) = host.start(&[]);
    let status = format!("{CLAIMS}/a/status");
    host.api.break_path(&status, 500);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    plugin.wait_for_log("cannot write the devices' UUIDs");

    host.api.break_path(&status, 403);
    wait_until("a second warning", || plugin.log().matches("cannot write the devices' UUIDs").count() == 2);
}
