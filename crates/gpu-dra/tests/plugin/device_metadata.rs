//! The files that describe a request's devices to its containers.

use std::fs;

use serde_json::{Value, json};
use testkit::{Claim, Device, Host, assert_has, names_in, result, wait_for, wait_until};

use crate::{NOTHING, host_with};

const ON: &str = "--feature-gates=DeviceMetadata=true,DynamicMIG=true";

/// The path below the well-known directory, and the content, of the one file that a container with this device gets.
fn file_of(host: &Host, device: &Device) -> Option<(String, Value)> {
    let edits = host.edits(std::slice::from_ref(device))?;
    edits["mounts"].as_array()?.iter().find_map(|mount| {
        let place =
            mount["containerPath"].as_str()?.strip_prefix("/var/run/kubernetes.io/dra-device-attributes/")?;
        assert_eq!(mount["options"][0], "ro");
        Some((place.into(), serde_json::from_slice(&fs::read(mount["hostPath"].as_str()?).ok()?).unwrap()))
    })
}

fn leftovers(host: &Host) -> Vec<String> {
    names_in(host.state("metadata"))
}

fn name_in_pod(host: &Host, claim: &Claim, name: &str) {
    host.edit_claim(claim, |object| {
        object["metadata"]["annotations"] = json!({"resource.kubernetes.io/pod-claim-name": name});
    });
}

#[test]
fn each_request_gets_a_file_with_the_published_attributes_of_its_own_devices() {
    let host = host_with("gb200", 3);
    let (_plugin, kubelet) = host.start(&[ON]);
    let published = wait_for(
        "all GPUs",
        || host.devices().unwrap_or_default(),
        |devices| (0..3).all(|gpu| devices.iter().any(|device| device["name"] == format!("gpu-{gpu}"))),
    );
    let partition = published
        .iter()
        .filter_map(|device| device["name"].as_str())
        .find(|name| name.starts_with("gpu-2-mig"));
    let pool = "00000000-0000-0000-0000-000000000001.1";
    let channel =
        json!({"request": "channel", "driver": "gpu.nvidia.com", "pool": pool, "device": "imex-channel-300"});
    let results =
        [result("pair", "gpu-0"), result("pair", "gpu-1"), result("any/small", partition.unwrap()), channel];
    let claim = host.claim_with("a", json!({"results": results}));
    let described = |name: &str| {
        let attributes = &published.iter().find(|device| device["name"] == name).unwrap()["attributes"];
        json!({"driver": "gpu.nvidia.com", "pool": "node-1", "name": name, "attributes": attributes})
    };
    let of_channel = json!({"driver": "gpu.nvidia.com", "pool": pool, "name": "imex-channel-300",
                            "attributes": {"type": {"string": "imex-channel"}, "channel": {"int": 300}}});
    let file = |directory: &str, request: &str, devices: Value| {
        let content = json!({"apiVersion": "metadata.resource.k8s.io/v1alpha1", "kind": "DeviceMetadata",
            "metadata": {"name": "a", "namespace": "default", "uid": "uid-a", "generation": 1},
            "requests": [{"name": request, "devices": devices}]});
        Some((format!("resourceclaims/a/{directory}/gpu.nvidia.com-metadata.json"), content))
    };
    let pair = file("pair", "pair", json!([described("gpu-0"), described("gpu-1")]));
    let any = file("any", "any/small", json!([described(partition.unwrap())]));
    let wanted = [pair.clone(), pair, any, file("channel", "channel", json!([of_channel]))];

    // The second prepare finds the partition made.
    for _ in 0..2 {
        let devices = kubelet.prepare(&claim).unwrap();
        assert_eq!(Vec::from_iter(devices.iter().map(|device| file_of(&host, device))), wanted);
    }
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(leftovers(&host), NOTHING);
}

#[test]
fn a_claim_from_a_template_has_its_name_in_the_pod_which_must_be_a_dns_label() {
    let host = host_with("a100", 1);
    let ((_plugin, kubelet), claim) = (host.start(&[ON]), host.claim("a", &["gpu-0"]));
    for name in ["../../etc", "a/b", "GPU", " gpu", &"a".repeat(64)] {
        name_in_pod(&host, &claim, name);
        assert_has(kubelet.prepare(&claim).unwrap_err(), "needs a DNS label");
    }
    let bad_request = host.claim_with("b", json!({"results": [result("../a", "gpu-0")]}));
    assert_has(kubelet.prepare(&bad_request).unwrap_err(), "the request's name is");
    assert_eq!([leftovers(&host), host.claim_files()], [NOTHING; 2]);

    name_in_pod(&host, &claim, "my-gpu");
    let (place, content) = file_of(&host, &kubelet.prepare(&claim).unwrap()[0]).unwrap();
    assert_eq!(place, "resourceclaimtemplates/my-gpu/gpu/gpu.nvidia.com-metadata.json");
    assert_eq!(content["podClaimName"], "my-gpu");
}

#[test]
fn a_claim_keeps_its_file_without_the_gate_and_a_file_without_a_claim_is_swept() {
    let host = host_with("a100", 2);
    let (plugin, kubelet) = host.start(&[ON]);
    let [kept, later] = [0, 1].map(|gpu| host.claim(&format!("c{gpu}"), &[&format!("gpu-{gpu}")]));
    let devices = kubelet.prepare(&kept).unwrap();
    let file = file_of(&host, &devices[0]).unwrap();
    // A release without this feature leaves the files when it unprepares a claim.
    drop(plugin);
    testkit::write(host.state("metadata/uid-lost/gpu.json"), "{}");
    fs::remove_dir_all(host.state("metadata/uid-c0")).unwrap();

    let (_plugin, kubelet) = host.start(&[]);
    wait_until("the sweep", || leftovers(&host) == ["uid-c0"]);
    wait_until("the file's return", || file_of(&host, &devices[0]).as_ref() == Some(&file));
    assert_eq!(kubelet.prepare(&kept).unwrap(), devices);
    assert_eq!(file_of(&host, &kubelet.prepare(&later).unwrap()[0]), None);
}

#[test]
fn after_a_reboot_the_file_has_the_new_drivers_version() {
    let host = host_with("a100", 1);
    let ((plugin, kubelet), claim) = (host.start(&[ON]), host.claim("a", &["gpu-0"]));
    let version = |devices: Vec<Device>| {
        let (_, content) = file_of(&host, &devices[0]).unwrap();
        content["requests"][0]["devices"][0]["attributes"]["driverVersion"]["version"].clone()
    };
    assert_eq!(version(kubelet.prepare(&claim).unwrap()), "580.95.5");
    drop(plugin);
    host.sim().install(&"590.44.01".parse().unwrap()).unwrap();
    host.sim().reboot().unwrap();
    let (_plugin, kubelet) = host.start(&[ON]);
    assert_eq!(version(kubelet.prepare(&claim).unwrap()), "590.44.1");
}

#[test]
fn two_requests_with_one_device_each_have_their_file() {
    let host = host_with("a100", 1);
    let (_plugin, kubelet) = host.start(&[ON]);
    let mut watcher = result("watcher", "gpu-0");
    watcher["adminAccess"] = true.into();
    let devices =
        kubelet.prepare(&host.claim_with("a", json!({"results": [watcher, result("job", "gpu-0")]})));
    let mounts = host.edits(&devices.unwrap()[..1]).unwrap()["mounts"].to_string();
    ["watcher", "job"].iter().for_each(|request| assert_has(&mounts, format!("resourceclaims/a/{request}/")));
}
