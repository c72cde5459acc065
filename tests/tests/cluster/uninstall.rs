//! `helm uninstall`, with its hook.

use e2e::{Cluster, SIMULATED};
use serde_json::json;
use testkit::assert_has;

const UNINSTALL: &str = "helm uninstall gpu-dra -n gpu-dra 2>&1";
const FILES: &str =
    "find /var/run/cdi /var/lib/gpu-dra /var/lib/kubelet/plugins/gpu.nvidia.com -mindepth 1 -maxdepth 1";

/// A denial would say "not permitted".
fn can_open_an_unclaimed_gpu(cluster: &Cluster) -> bool {
    cluster
        .exec("intruder", "mknod /tmp/gpu c 195 0 || true; cat /tmp/gpu 2>&1 || true")
        .contains("No such device")
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn it_fails_under_claims_and_then_leaves_nothing_but_on_a_node_that_it_cannot_reach() {
    let values = "simulation.profile=gb200,simulation.gpus=1,imex.enabled=true,mps.enabled=true,enforcement.mode=enforce";
    let mut cluster = Cluster::with(&format!("{SIMULATED} --set {values},uninstall.timeoutSeconds=30"));
    cluster.forget_release();
    cluster.wait_for("kubectl get resourceslices -o yaml", |slices| slices.contains("imex-channel"));
    cluster.run("kubectl apply -f deploy/sharing/mps.yaml");
    let container =
        json!({"name": "main", "image": "debian:stable-slim", "securityContext": {"privileged": true}});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "intruder"}, "spec": {"containers": [container]}}));
    testkit::wait_until("the rules", || !can_open_an_unclaimed_gpu(&cluster));
    cluster.exec("mps-b", "true");

    let refusal = cluster.run(&format!("! {UNINSTALL}"));
    assert_has(refusal, "without the plugin: default/mps-a, default/mps-b. Delete them");
    assert!(!can_open_an_unclaimed_gpu(&cluster));
    cluster.run(
        "helm rollback gpu-dra -n gpu-dra $(helm list -n gpu-dra --uninstalling --no-headers | cut -f3)",
    );
    assert_has(cluster.run("helm status gpu-dra -n gpu-dra"), "STATUS: deployed");
    cluster.run("kubectl delete pods mps-a mps-b");

    let as_hook = "kubectl --as system:serviceaccount:gpu-dra:gpu-dra-uninstall --as-group system:masters";
    let line = format!(
        "! {as_hook} delete resourceslices --field-selector spec.nodeName=node-1 --dry-run=server 2>&1"
    );
    assert_has(cluster.run(&line), "may delete only the IMEX pools");

    // No kubelet runs its pods. The taint keeps the hook's own pod away.
    let taints = json!([{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]);
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "down", "labels": {"kubernetes.io/os": "linux"}},
        "spec": {"unschedulable": true, "taints": taints}}));
    cluster.run(
        r#"kubectl taint node down node.kubernetes.io/not-ready- || true
           kubectl patch node down --subresource status --type merge -p '{"status": {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "9"},
               "conditions": [{"type": "Ready", "status": "True"}]}}'"#,
    );
    cluster.wait_for("kubectl -n gpu-dra get pods --field-selector spec.nodeName=down -o name", |pods| {
        pods.contains("kubelet-plugin")
    });
    let report = cluster.run(UNINSTALL);
    let events = cluster.run("kubectl get events --field-selector reason=NotCleanedUp");
    cluster.run("kubectl delete node down; kubectl -n gpu-dra delete pods --field-selector spec.nodeName=down --force");
    assert_has(&report, "1 of 2 nodes are clean");
    assert_has(&report, "node down was not cleaned up: it could not be reached in time");
    assert_has(events, "node/down");

    assert!(can_open_an_unclaimed_gpu(&cluster));
    assert_eq!(cluster.run(&format!("{FILES} ! -type s")), "");
    cluster.wait_for("kubectl get resourceslices -o name", str::is_empty);
    assert!(!cluster.get("node node-1")["metadata"]["labels"].to_string().contains("nvidia.com/gpu.clique"));
    let left =
        "kubectl get clusterroles,clusterrolebindings,roles,serviceaccounts,jobs,pods -n gpu-dra -o name";
    cluster.wait_for(left, |names| !names.contains("gpu-dra"));
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn forced_it_keeps_what_running_pods_need() {
    let mut cluster = Cluster::with(&format!("{SIMULATED} --set controller.tolerations=null"));
    cluster.start_pod("a", |_| {});
    let uuids = cluster.uuids_in("a");
    cluster.forget_release();
    cluster.run(
        "kubectl -n gpu-dra annotate daemonset gpu-dra-kubelet-plugin gpu.nvidia.com/force-uninstall=true",
    );
    assert_has(cluster.run(UNINSTALL), "node node-1 was cleaned up in part: 1 claims are still prepared");
    cluster.restart_container("a");
    assert_eq!(cluster.uuids_in("a"), uuids);

    cluster.install(SIMULATED);
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}
