//! Manifests that were written for the device plugin.
//!
//! These run before `doctor`'s stand-in for it, after which the node keeps `nvidia.com/gpu` in its status.

use e2e::{Cluster, SIMULATED};
use serde_json::{Value, json};
use testkit::{complaint_of, wait_for};

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn extended_resources_give_a_gpu_and_a_partition_of_the_named_profile() {
    let cluster = Cluster::with(SIMULATED);
    cluster.simulate("mig", "--gpu 0 3g.40gb@4 1g.10gb+me 1g.10gb");
    let devices = cluster.devices(10);
    cluster.run(
        "kubectl apply -f deploy/extended-resources
         sed 's/1g.10gb/&.me/; s/extended-mig/media/' deploy/extended-resources/mig.yaml | kubectl apply -f -",
    );
    let seen = ["extended-gpu", "extended-mig", "media"].map(|pod| {
        let uuid = cluster.uuids_in(pod).pop().unwrap();
        let device = devices.iter().find(|device| device["attributes"]["uuid"]["string"] == uuid).unwrap();
        json!(["type", "profile"].map(|name| &device["attributes"][name]["string"]))
    });
    assert_eq!(json!(seen), json!([["gpu", null], ["mig", "1g.10gb"], ["mig", "1g.10gb+me"]]));

    // Kubernetes 1.34 never frees such a claim if it is deleted before its pod has gone.
    cluster.run("kubectl delete pods --all");
    cluster.wait_for("kubectl get resourceclaims -o name", str::is_empty);
    cluster.assert_no_claim_is_left();
    cluster.simulate("mig", "--gpu 0 --off");
    cluster.devices(8);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_plugin_removes_a_departed_device_plugins_resources_and_may_change_nothing_else() {
    let cluster = Cluster::with(SIMULATED);
    let patch = |kubectl: &str, node: &str, change: Value| {
        format!("{kubectl} patch node {node} --subresource status --type merge -p '{change}'")
    };
    let resources = |amounts: Value| json!({"status": {"capacity": amounts, "allocatable": amounts}});
    let set = json!({"nvidia.com/gpu": "0", "nvidia.com/mig-1g.10gb": "0", "nvidia.com/nic": "2", "example.com/a": "0"});
    cluster.run(&patch("kubectl", "node-1", resources(set)));
    let status = cluster.wait_for(
        "kubectl get node node-1 -o jsonpath='{.status.capacity}{.status.allocatable}'",
        |status| !status.contains("nvidia.com/gpu") && !status.contains("nvidia.com/mig"),
    );
    assert!(status.contains("nvidia.com/nic") && status.contains("example.com/a"), "{status}");

    // kubectl would read the status first, which the plugin may not.
    cluster.run(
        "kubectl create clusterrole reader --verb get --resource nodes/status
         kubectl create clusterrolebinding reader --clusterrole reader --serviceaccount gpu-dra:gpu-dra-kubelet-plugin",
    );
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}, "spec": {"unschedulable": true}}));
    let (plugin, only) = (cluster.kubectl_as_plugin(), "may only remove nvidia.com resources that are 0");
    for (node, change, why) in [
        ("other", resources(json!({"nvidia.com/gpu": null})), "may change only that Node"),
        ("node-1", resources(json!({"nvidia.com/nic": null})), only),
        ("node-1", resources(json!({"example.com/a": null})), only),
        ("node-1", resources(json!({"nvidia.com/gpu": "8"})), only),
        ("node-1", json!({"status": {"conditions": []}}), only),
        ("node-1", json!({"status": {"addresses": null}}), only),
        ("node-1", json!({"metadata": {"labels": {"a": "b"}}}), only),
    ] {
        let line = patch(&plugin, node, change);
        wait_for(&line, || complaint_of(&mut cluster.command(&line)), |refusal| refusal.contains(why));
    }
    cluster.run("kubectl delete clusterrole/reader clusterrolebinding/reader node/other");
    cluster.run(&patch(
        "kubectl",
        "node-1",
        resources(json!({"nvidia.com/nic": null, "example.com/a": null})),
    ));
}
