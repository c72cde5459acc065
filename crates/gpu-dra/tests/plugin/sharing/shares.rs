//! Several claims on one device.

use testkit::assert_has;

use super::*;
use crate::host_with;
use crate::mig::{ON_DEMAND, first_uuid, mig_mode, partitions, small, wait_for_count};

const BY_MEMORY: &str = "--consumable-shares=memory";

#[test]
fn each_mode_publishes_the_go_drivers_capacities() {
    let range = |value: &str, default: &str, min: &str, step: &str| {
        let range = json!({"min": min, "max": value, "step": step});
        json!({"value": value, "requestPolicy": {"default": default, "validRange": range}})
    };
    let (whole, optional) = (json!({"memory": {"value": "23034Mi"}}), range("23034Mi", "0", "0", "1Mi"));
    for (flags, capacity) in [
        (&[BY_MEMORY][..], json!({"memory": range("23034Mi", "23034Mi", "1Mi", "1Mi")})),
        (&["--consumable-shares=unlimited"], json!({"memory": optional})),
        (&["--consumable-shares=4"], json!({"memory": optional, "shares": range("4", "1", "1", "1")})),
        (&[], whole.clone()),
        (&[BY_MEMORY, "--feature-gates=ConsumableShares=false"], whole.clone()),
    ] {
        let host = host_with("l4", 1);
        let _running = host.start(flags);
        let device = host.wait_for_devices(&["gpu-0"]).remove(0);
        assert_eq!(device["capacity"], capacity, "{flags:?}");
        assert_eq!(device["allowMultipleAllocations"] == true, capacity != whole, "{flags:?}");
    }
}

#[test]
fn namespaces_share_a_gpu_and_the_last_claim_out_restores_it() {
    let host = host_with("h100", 1);
    host.sim().set_time_slice(0, "short").unwrap();
    let (_plugin, kubelet) = host.start(&[BY_MEMORY]);
    let part =
        |name, configs: &[Value]| share_claim(&host, name, "gpu-0", json!({"memory": "10Gi"}), configs);
    let long = [time_slicing("Long")];
    let (first, second, indifferent) = (part("a", &long), part("b", &long), part("c", &[]));
    for claim in [&first, &second, &indifferent] {
        assert_eq!(kubelet.prepare(claim).unwrap()[0].share_id.as_ref(), Some(&claim.name));
    }
    let contrary = part("d", &[time_slicing("Medium")]);
    assert_has(kubelet.prepare(&contrary).unwrap_err(), "whose share has another sharing config");
    assert_has(kubelet.prepare(&host.claim("whole", &["gpu-0"])).unwrap_err(), "held by claim");

    for leaving in [&contrary, &first, &indifferent] {
        kubelet.unprepare(leaving).unwrap();
        assert_eq!(settings(&host, 0).0, "Long");
    }
    finish(&host, &kubelet, &[&second], &[("Short", "Default")]);
}

#[test]
fn one_claims_shares_of_a_device_must_agree_too() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[BY_MEMORY]);
    let results =
        ["a", "b"].map(|id| with(share(id, "gpu-0", json!({"memory": "1Gi"})), "request", id.into()));
    let configs = [time_slicing("Long"), with(time_slicing("Short"), "requests", json!(["b"]))];
    let claim = host.claim_with("a", json!({"results": results, "config": configs}));
    assert_has(kubelet.prepare(&claim).unwrap_err(), "requests \"a\" and \"b\" have shares of gpu-0");
    assert_restored(&host, &[UNTOUCHED]);
}

#[test]
fn a_share_gets_its_time_slice_beside_a_claim_whose_record_is_the_go_drivers() {
    let host = host_with("h100", 1);
    let adopted = json!({"request": "gpu", "name": "gpu-0", "uuid": host.uuid(0), "shareId": "old",
        "adoptedIds": ["k8s.gpu.nvidia.com/claim=uid-old-gpu-0"]});
    let record = json!({"version": 1, "uid": "uid-old", "namespace": "old", "name": "old",
        "bootId": host.sim().state().unwrap().boot_id, "devices": [adopted]});
    testkit::write(host.state("claims/uid-old.json"), record.to_string());
    testkit::write(host.state("holders").join(host.uuid(0)).join("uid-old"), "");
    let old = share_claim(&host, "old", "gpu-0", json!({"memory": "1Gi"}), &[]);
    let (_plugin, kubelet) = host.start(&[BY_MEMORY]);

    let new = share_claim(&host, "new", "gpu-0", json!({"memory": "1Gi"}), &[time_slicing("Long")]);
    kubelet.prepare(&new).unwrap();
    assert_eq!(settings(&host, 0).0, "Long");
    finish(&host, &kubelet, &[&new, &old], &[UNTOUCHED]);
}

#[test]
fn a_shared_partition_is_made_for_the_first_claim_and_destroyed_after_the_last() {
    let host = host_with("h100", 1);
    host.api.upgrade_to(37, 0);
    let (_plugin, kubelet) = host.start(&[BY_MEMORY, ON_DEMAND]);
    for device in wait_for_count(&host, 26) {
        assert_eq!(device["allowMultipleAllocations"], true);
        // Otherwise one share would take all of the partition's engines.
        assert_eq!(device["capacity"]["multiprocessors"]["requestPolicy"]["default"], "0");
    }
    let [first, second] =
        ["a", "b"].map(|name| share_claim(&host, name, &small(0), json!({"memory": "1Gi"}), &[]));
    let devices = [&first, &second].map(|claim| kubelet.prepare(claim).unwrap());
    let uuid = first_uuid(&host, 0);
    devices.iter().for_each(|devices| assert_has(host.edits(devices).unwrap()["env"].to_string(), &uuid));

    kubelet.unprepare(&first).unwrap();
    assert_eq!((partitions(&host, 0).len(), first_uuid(&host, 0)), (1, uuid));
    finish(&host, &kubelet, &[&second], &[UNTOUCHED]);
    assert_eq!((partitions(&host, 0).len(), mig_mode(&host, 0)), (0, (false, false)));
}

#[test]
fn a_cluster_that_drops_shares_is_reported_and_gets_no_placeholder() {
    let host = host_with("l4", 2);
    host.api.admit_with(|object| {
        for device in object.pointer_mut("/spec/devices").and_then(|d| d.as_array_mut()).into_iter().flatten()
        {
            device.as_object_mut().unwrap().remove("allowMultipleAllocations");
        }
    });
    let _running = host.start(&[BY_MEMORY]);
    host.wait_for_event("Turn on the cluster's feature gate DRAConsumableCapacity");
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
}
