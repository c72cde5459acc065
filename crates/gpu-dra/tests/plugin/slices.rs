use std::time::Duration;

use serde_json::json;
use testkit::{Availability, Host, NODE, wait_for};

use crate::host_with;

/// Counts the writes over a few seconds. A slow machine can hide a write from this, but never invent one.
fn writes_at_rest(host: &Host) -> usize {
    let before = host.api.writes();
    std::thread::sleep(Duration::from_secs(3));
    host.api.writes() - before
}

#[test]
fn the_slice_belongs_to_the_node_and_is_written_once() {
    let host = host_with("h100", 1);
    let (plugin, _) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);

    let slice = host.api.slices().remove(0);
    assert_eq!(slice["spec"]["nodeName"], NODE);
    assert_eq!(slice["spec"]["pool"], json!({"name": NODE, "generation": 1, "resourceSliceCount": 1}));
    let owner =
        json!([{"apiVersion": "v1", "kind": "Node", "name": NODE, "uid": "node-uid", "controller": true}]);
    assert_eq!(slice["metadata"]["ownerReferences"], owner);

    plugin.terminate();
    let (plugin, _) = host.start(&[]);
    plugin.wait_for_log("now publishes");
    assert_eq!((writes_at_rest(&host), host.api.writes()), (0, 1));
}

#[test]
fn wiped_edited_and_orphaned_slices_are_put_right() {
    let host = host_with("h100", 2);
    let _running = host.start(&[]);
    let devices = host.wait_for_devices(&["gpu-0", "gpu-1"]);

    host.api.wipe_slices();
    assert_eq!(host.wait_for_devices(&["gpu-0", "gpu-1"]), devices);

    let mut slice = host.api.slices().remove(0);
    slice["spec"]["devices"][0]["name"] = "edited".into();
    host.api.put_slice(slice.clone());
    assert_eq!(host.wait_for_devices(&["gpu-0", "gpu-1"]), devices);

    slice["metadata"]["name"] = "left-by-another-driver".into();
    slice["spec"]["pool"]["generation"] = 9.into();
    host.api.put_slice(slice);
    let generations =
        || host.api.slices().iter().map(|s| s["spec"]["pool"]["generation"].clone()).collect::<Vec<_>>();
    wait_for("one slice at the newest generation", generations, |generations| generations == &[9]);
}

#[test]
fn a_server_that_alters_the_slice_causes_no_write_loop() {
    let host = host_with("h100", 1);
    host.api
        .admit_with(|slice| drop(slice.pointer_mut("/spec/devices/0/capacity").map(serde_json::Value::take)));
    let (plugin, _) = host.start(&[]);
    plugin.wait_for_log("the API server altered slice");
    assert_eq!(writes_at_rest(&host), 0);
}

#[test]
fn publishing_outlasts_an_api_server_outage() {
    let host = host_with("h100", 1);
    host.api.set(Availability::Down);
    let (plugin, _) = host.start(&[]);
    plugin.wait_for_log("cannot read this node's annotations");
    host.api.set(Availability::Up);
    host.wait_for_devices(&["gpu-0"]);

    host.api.set(Availability::Down);
    host.sim().partition(0, "7g.80gb").unwrap();
    plugin.wait_for_log("cannot publish ResourceSlices");
    host.api.wipe_slices();
    host.api.set(Availability::Up);
    host.wait_for_devices(&["gpu-0-mig-7g80gb-0-0"]);
}

#[test]
fn every_watch_is_on_this_node_alone() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    for watch in wait_for("the Node's and the slices'", || host.api.watched(), |all| all.len() >= 2) {
        let selects = |field| watch.contains(&format!("{field}%3D{NODE}"));
        assert!(selects("metadata.name") || selects("spec.nodeName"), "{watch}");
    }
}

#[test]
fn an_idle_plugin_follows_an_upgrade_of_the_control_plane() {
    let host = host_with("h100", 1);
    let gates = "--feature-gates=DynamicMIG=true,ConsumableShares=true";
    let (plugin, _) = host.start(&[gates, "--consumable-shares=memory"]);
    let shape = || {
        let is_shared = |device: &serde_json::Value| device["allowMultipleAllocations"] == true;
        host.devices().map(|devices| (host.api.slices().len(), devices.iter().any(is_shared)))
    };
    wait_for("counters beside the devices", shape, |now| *now == Some((1, false)));
    for (minor, patch, expected) in [(36, 1, (2, false)), (36, 2, (2, true))] {
        // The plugin is idle once it has seen its own write.
        writes_at_rest(&host);
        let failures = || plugin.log().matches("cannot publish").count();
        let before = failures();
        host.api.set(Availability::Down);
        wait_for("the outage", failures, |now| *now > before);
        host.api.upgrade_to(minor, patch);
        host.api.set(Availability::Up);
        wait_for("the new version's slices", shape, |now| *now == Some(expected));
    }
}
