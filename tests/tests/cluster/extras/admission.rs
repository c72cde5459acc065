//! The admission policy, tried with the token that the kubelet gave to the plugin's pod.

use serde_json::{Value, json};
use testkit::{assert_has, complaint_of};

/// Makes no change, but passes through admission.
const DRY: &str = "--dry-run=server";

fn slice(name: &str, driver: &str, place: Value) -> Value {
    let mut spec = place;
    spec["driver"] = driver.into();
    spec["pool"] = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec})
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_plugin_may_write_its_own_nodes_objects_and_no_others() {
    let cluster = super::cluster();
    let plugin = cluster.kubectl_as_plugin();
    let create = |object: Value| format!("echo '{object}' | {plugin} create -f -");
    let status = |name: &str, status: Value| {
        let mut claim = cluster.get(&format!("resourceclaim {name}"));
        claim["status"].as_object_mut().unwrap().extend(status.as_object().unwrap().clone());
        let path =
            format!("/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/{name}/status?dryRun=All");
        format!("printf %s '{claim}' | {} replace --raw {path} -f -", plugin.replace(DRY, ""))
    };
    let label = |node: &str| format!("{plugin} label node {node} gpu.nvidia.com/tried=yes");
    let on = |node: &str| json!({"nodeName": node});

    cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-2"}, "spec": {"unschedulable": true}}));
    cluster.apply(&slice("theirs", "gpu.nvidia.com", on("node-2")));
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}});
    for (name, node) in [("ours", "node-1"), ("theirs", "node-2")] {
        cluster.apply(
            &json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": {"devices": {"requests": [request]}}}),
        );
        let result = json!({"request": "gpu", "driver": "gpu.nvidia.com", "pool": node, "device": "gpu-0"});
        // As the scheduler writes it. From 1.36 the API server tells a claim's node by this.
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let allocation =
            json!({"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}});
        let allocated = json!({"status": {"allocation": allocation}});
        cluster.run(&format!(
            "kubectl patch resourceclaim {name} --subresource status --type merge -p '{allocated}'"
        ));
    }
    let device_on =
        |node| json!({"devices": [{"driver": "gpu.nvidia.com", "pool": node, "device": "gpu-0"}]});

    let slices = "only the NVIDIA slices of that node";
    // From 1.36 the API server refuses those by itself, before it asks the policy.
    let claims = if cluster.version() < (36, 0) {
        "only the device status of claims on that node"
    } else {
        "requires resource="
    };
    let unbound = format!(
        "kubectl --as system:serviceaccount:gpu-dra:gpu-dra-kubelet-plugin {DRY} label node node-1 a=b"
    );
    let forbidden = [
        (create(slice("a", "gpu.nvidia.com", on("node-2"))), slices),
        (create(slice("a", "gpu.nvidia.com", json!({"allNodes": true}))), slices),
        (create(slice("a", "nic.example.com", on("node-1"))), slices),
        (format!("kubectl get resourceslice theirs -o json | {plugin} replace -f -"), slices),
        (format!("{plugin} delete resourceslice theirs"), slices),
        (status("theirs", device_on("node-2")), claims),
        (status("ours", json!({"reservedFor": [{"resource": "pods", "name": "a", "uid": "a"}]})), claims),
        (label("node-2"), "the plugin on node-1 may change only that Node"),
        (format!("{plugin} label node node-1 tried=yes"), "may only set its own labels"),
        (unbound, "a token that is bound to a pod"),
    ];
    // The API server takes a moment to load a new policy.
    cluster.wait_for(&format!("! {}", label("node-2")), |_| true);
    let answers = forbidden.map(|(line, why)| (complaint_of(&mut cluster.command(&line)), why));
    for line in [
        create(slice("a", "gpu.nvidia.com", on("node-1"))),
        status("ours", device_on("node-1")),
        label("node-1"),
    ] {
        cluster.run(&line);
    }
    let as_controller = format!("kubectl --as system:serviceaccount:gpu-dra:gpu-dra-controller {DRY}");
    cluster.run(&format!("{as_controller} delete resourceslice theirs"));
    cluster.run("kubectl delete node/node-2 resourceslice/theirs --ignore-not-found");
    answers.into_iter().for_each(|(answer, why)| assert_has(answer, why));
}
