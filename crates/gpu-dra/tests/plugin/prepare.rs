use serde_json::json;
use testkit::{Device, NODE, assert_has, result};

use crate::{NOTHING, admin_claim, each, host_with};

#[test]
fn a_container_gets_exactly_its_gpus_and_unprepare_leaves_nothing() {
    let host = host_with("h100", 4);
    let (_plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-1", "gpu-3"]);
    let devices = kubelet.prepare(&claim).unwrap();

    let cdi_ids = vec![
        format!("k8s.gpu.nvidia.com/device={}", host.uuid(1)),
        "k8s.gpu.nvidia.com/claim=uid-a-gpu-1".into(),
    ];
    let first = Device {
        requests: vec!["gpu".into()],
        pool: NODE.into(),
        name: "gpu-1".into(),
        cdi_ids,
        share_id: None,
    };
    assert_eq!((devices.len(), &devices[0]), (2, &first));

    let edits = host.edits(&devices).unwrap();
    let nodes = "nvidiactl nvidia-uvm nvidia-uvm-tools nvidia-modeset \
                 nvidia1 dri/card2 dri/renderD129 nvidia3 dri/card4 dri/renderD131";
    assert_eq!(
        each(&edits["deviceNodes"], "path"),
        nodes.split(' ').map(|name| format!("/dev/{name}")).collect::<Vec<_>>()
    );
    let [one, three] = [1, 3].map(|gpu| format!("GPU_DRA_UUID_GPU_{gpu}={}", host.uuid(gpu)));
    assert_eq!(edits["env"], json!(["NVIDIA_VISIBLE_DEVICES=void", one, three]));
    assert_eq!(each(&edits["mounts"], "containerPath"), ["/.gpu-dra/driver"]);

    kubelet.unprepare(&claim).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn both_calls_can_be_repeated_also_across_a_restart() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    kubelet.unprepare(&claim).unwrap();
    let first = kubelet.prepare(&claim).unwrap();
    assert_eq!(kubelet.prepare(&claim).unwrap(), first);

    drop(plugin);
    let (_plugin, kubelet) = host.start(&[]);
    assert_eq!(kubelet.prepare(&claim).unwrap(), first);
    kubelet.unprepare(&claim).unwrap();
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn subrequests_shares_and_other_drivers_results_are_handled() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let nic = json!({"request": "net", "driver": "nic.example.com", "pool": "rack", "device": "gpu-1"});
    let mut gpu = result("main/small", "gpu-0");
    gpu["shareID"] = "share-1".into();
    let config = json!([
        {"source": "FromClaim", "opaque": {"driver": "nic.example.com", "parameters": {"mtu": 9000}}},
        {"source": "FromClass", "opaque": {"driver": "gpu.nvidia.com",
            "parameters": {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}}},
    ]);

    let devices =
        kubelet.prepare(&host.claim_with("a", json!({"results": [nic, gpu], "config": config}))).unwrap();
    let seen: Vec<_> =
        devices.iter().map(|d| (d.requests.join(","), d.name.as_str(), d.share_id.as_deref())).collect();
    assert_eq!(seen, [("main".into(), "gpu-0", Some("share-1"))]);
}

#[test]
fn a_held_device_is_refused_and_the_refused_claim_takes_nothing() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let (holder, both) = (host.claim("holder", &["gpu-1"]), host.claim("both", &["gpu-0", "gpu-1"]));
    let held = kubelet.prepare(&holder).unwrap();
    let files = host.claim_files();

    assert_has(kubelet.prepare(&both).unwrap_err(), "gpu-1 is held by claim default/holder");
    assert_eq!(host.claim_files(), files);
    kubelet.unprepare(&both).unwrap();
    assert!(host.edits(&held).is_some() && kubelet.prepare(&both).is_err());

    kubelet.unprepare(&holder).unwrap();
    kubelet.prepare(&both).unwrap();
}

#[test]
fn admin_access_neither_needs_nor_takes_ownership() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let (before, after) = (admin_claim(&host, "before", "gpu-0"), admin_claim(&host, "after", "gpu-0"));
    kubelet.prepare(&before).unwrap();
    kubelet.prepare(&host.claim("owner", &["gpu-0"])).unwrap();
    assert!(host.edits(&kubelet.prepare(&after).unwrap()).is_some());

    kubelet.unprepare(&before).unwrap();
    kubelet.unprepare(&after).unwrap();
    assert_has(kubelet.prepare(&host.claim("rival", &["gpu-0"])).unwrap_err(), "held by claim default/owner");
}

#[test]
fn two_requests_of_a_claim_may_name_one_device() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let mut watcher = result("watch", "gpu-0");
    watcher["adminAccess"] = true.into();
    let devices = kubelet
        .prepare(&host.claim_with("a", json!({"results": [result("work", "gpu-0"), watcher]})))
        .unwrap();
    assert!(devices.len() == 2 && host.edits(&devices).is_some());
}
