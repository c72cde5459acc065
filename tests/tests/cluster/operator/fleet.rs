//! `status`, `doctor` and `preflight`, as from an administrator's laptop.

use serde_json::json;
use testkit::{assert_has, single_spaced};

use super::{cluster, plugin};

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_broken_node_shows_each_of_its_gpus_with_the_reason() {
    let cluster = cluster();
    let (status, doctor) = (format!("{} status", plugin()), format!("{} doctor", plugin()));
    assert_has(single_spaced(&cluster.run(&doctor)), "ok nodes 1 GPU node passed every check");

    cluster.run("kubectl annotate node node-1 gpu.nvidia.com/exclude=GPU-3");
    cluster.simulate("xid", "--gpu 1 79");
    let text = single_spaced(&cluster.wait_for(&status, |text| {
        text.contains("4 GPUs, 2 free, 1 unhealthy, 1 excluded") && text.contains("XID")
    }));
    for row in [
        "HBM3 4 2 0 0 1 1 0",
        "unhealthy 1 node-1/gpu-1 XID 79 (fell off the bus)",
        "excluded 1 node-1/gpu-3 the annotation",
    ] {
        assert_has(&text, row);
    }
    let findings = single_spaced(&cluster.run(&format!("! {doctor}")));
    assert_has(&findings, "FAILED health gpu-1 is unschedulable since");
    assert_has(&findings, "\n on 1 node: node-1\n fix: ");

    cluster.run("kubectl annotate node node-1 gpu.nvidia.com/exclude- gpu.nvidia.com/maintenance=true");
    cluster.wait_for(&status, |text| text.contains("4 GPUs, 4 in maintenance"));
    cluster.simulate("reboot", "");
    cluster.run("kubectl annotate node node-1 gpu.nvidia.com/maintenance-");
    cluster.wait_for(&status, |text| text.contains("4 GPUs, 4 free"));
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_request_for_the_extended_resource_fails_doctor_and_preflight_without_the_gate() {
    let cluster = cluster();
    let container = json!({"name": "main", "image": "debian:stable-slim", "resources": {"limits": {"nvidia.com/gpu": 1}}});
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 0});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "old"}, "spec": spec}));
    let versions = "kubectl get deviceclasses -o jsonpath='{.items[*].metadata.resourceVersion}'";
    let before = cluster.run(versions);
    let [doctor, preflight] = ["doctor", "preflight"]
        .map(|command| single_spaced(&cluster.run(&format!("{} {command} || true", plugin()))));
    let status = if cluster.has_gate("DRAExtendedResource") { "ok" } else { "FAILED" };
    assert_has(doctor, format!("{status} extended-resources"));
    assert_has(&preflight, format!("{status} resources nvidia.com/gpu is requested by 1 pod (default/old)"));
    assert_has(&preflight, "gpu-dra runs as gpu-dra/gpu-dra-kubelet-plugin");
    assert_eq!(cluster.run(versions), before);
}
