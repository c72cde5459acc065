use e2e::{Cluster, SIMULATED};
use serde_json::json;
use testkit::assert_has;

/// With no kernel driver behind it, a permitted node says "No such device", and a forbidden one "not permitted".
const OPEN_OWN_AND_ANOTHER_GPU: &str =
    "cat /dev/nvidia[0-9] 2>&1 || mknod /tmp/other c 195 31; cat /tmp/other 2>&1 || rm /tmp/other";

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_pod_keeps_its_gpu_and_no_other_through_a_resource_update_and_a_runtime_restart() {
    let cluster = Cluster::with(SIMULATED);
    cluster.start_pod("a", |_| {});
    let verdicts = cluster.exec("a", OPEN_OWN_AND_ANOTHER_GPU);
    assert_has(verdicts.lines().next().unwrap(), "No such device");
    assert_has(verdicts.lines().last().unwrap(), "not permitted");

    // What a resize or the CPU manager does. Kubernetes 1.34 refuses to resize a container that has a claim.
    let id = cluster
        .wait_for("kubectl get pod a -o jsonpath='{.status.containerStatuses[0].containerID}'", |id| {
            !id.is_empty()
        });
    let id = id.trim_start_matches("containerd://");
    cluster.run(&format!("runc --root /run/containerd/runc/k8s.io update --cpu-share 512 {id}"));
    cluster.restart("containerd");
    assert_eq!(cluster.exec("a", OPEN_OWN_AND_ANOTHER_GPU), verdicts);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_rollout_to_yaml_specs_rewrites_no_slice_and_a_container_restarts_after_it() {
    let mut cluster = Cluster::with(SIMULATED);
    cluster.start_pod("a", |_| {});
    let uuids = cluster.uuids_in("a");
    let version = "kubectl get resourceslices -o jsonpath='{.items[*].metadata.resourceVersion}'";
    let before = cluster.run(version);

    cluster.install(&format!("{SIMULATED} --set kubeletPlugin.cdiFormat=yaml"));
    cluster.wait_for("ls /var/run/cdi", |names| {
        names.lines().map(|name| name.ends_with(".yaml")).eq([true, true])
    });
    cluster.command("kubectl exec a -- kill 1").output().unwrap();
    cluster
        .wait_for("kubectl get pod a -o jsonpath='{.status.containerStatuses[0].restartCount}'", |count| {
            count == "1"
        });
    assert_eq!((cluster.uuids_in("a"), cluster.run(version)), (uuids, before));

    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_refused_claim_shows_its_cause_in_the_pods_event() {
    let cluster = Cluster::with(SIMULATED);
    let parameters =
        json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "powerLimitWatts": 300});
    cluster.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "power"},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}],
                             "config": [{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]}}}));
    cluster.start_pod("refused", |spec| {
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "power"}])
    });
    cluster.wait_for("kubectl events --for pod/refused", |events| events.contains("powerSettings.enabled"));
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}
