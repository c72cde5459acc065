//! The Go driver is played by objects and files in its formats. Its job is one that this driver has prepared.

use testkit::assert_has;

use super::*;

const KEY: &str = "resource.nvidia.com/computeDomain";

fn workload(kind: &str, name: &str, labels: &Value, pod: Value) -> Value {
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": "kube-node-lease", "labels": labels},
           "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}})
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_live_domain_finishes_under_the_go_drivers_daemon_while_the_other_node_serves() {
    let mut cluster = cluster_with("");
    [domain("old", "Single"), domain("idle", "Single"), pod("old", "old", "node-2")]
        .iter()
        .for_each(|own| cluster.apply(own));
    channels_of(&cluster, "old");
    let [old, idle] = ["old", "idle"]
        .map(|name| cluster.run(&format!("kubectl get computedomain {name} -o jsonpath={{.metadata.uid}}")));
    let template = cluster.get("resourceclaimtemplate old");
    cluster.run("helm uninstall gpu-dra -n gpu-dra --no-hooks");
    cluster.wait_for("kubectl -n gpu-dra get pods -o name", str::is_empty);
    cluster.run(&format!(
        "kubectl -n gpu-dra delete configmaps -l gpu.nvidia.com/imex-state; kubectl annotate nodes --all gpu.nvidia.com/imex-
         kubectl annotate crd computedomains.resource.nvidia.com meta.helm.sh/release-name-; kubectl label node node-2 {KEY}={old}"
    ));
    let as_gos = r#"for spec in /var/run/cdi/*-channel_*.json; do
                      [ ! -e $spec ] || mv $spec $(echo $spec | sed 's/-channel_/-claim_/; s/json$/yaml/')
                    done; cd /var/lib/kubelet/plugins/compute-domain.nvidia.com; rm -r /run/gpu-dra/imex *
                    touch checkpoint.json nvidia-cdi-hook pu.lock"#;
    NODES.iter().for_each(|node| drop(cluster.run_on(node, as_gos)));
    for uid in [&old, &idle] {
        let pod = json!({"nodeSelector": {KEY: uid}, "containers": [{"name": "daemon", "image": "debian:stable-slim"}]});
        let mut set = workload("DaemonSet", &format!("any-name-{uid}"), &json!({KEY: uid}), pod);
        set["metadata"]["finalizers"] = json!([KEY]);
        let mut own = json!({"apiVersion": template["apiVersion"], "kind": template["kind"], "metadata": set["metadata"], "spec": template["spec"]});
        own["metadata"]["labels"][format!("{KEY}Target")] = "Daemon".into();
        [set, own].iter().for_each(|object| cluster.apply(object));
    }
    let pod_spec = json!({"nodeSelector": {"no": "node"}, "containers": [{"name": "a", "image": "a", "command": ["compute-domain-controller"]}]});
    cluster.apply(&workload("Deployment", "go", &json!({"app": "go"}), pod_spec));

    // The domains turn the feature on, and the rollout finishes although it has to wait.
    install(&mut cluster, "");
    let log = "kubectl -n gpu-dra logs deployment/gpu-dra-controller";
    cluster.wait_for(log, |log| {
        log.contains("the Go driver's controller kube-node-lease/go serves ComputeDomains")
    });
    assert_eq!(cluster.run("kubectl -n gpu-dra get configmaps -l gpu.nvidia.com/imex-state -o name"), "");
    assert_eq!(starts(&cluster), ["1", "1"]);

    cluster.run("kubectl -n kube-node-lease delete deployment go");
    let leftovers = "kubectl -n kube-node-lease get daemonsets,resourceclaimtemplates -o name";
    cluster.wait_for(leftovers, |names| names.matches(&old).count() == 2 && !names.contains(&idle));
    [pod("idle", "idle", "node-1"), pod("joiner", "old", "node-1")]
        .iter()
        .for_each(|object| cluster.apply(object));
    assert_has(channels_of(&cluster, "idle"), "channel153");
    wait_for_event(&cluster, "joiner", "still run under the Go driver");
    wait_for_reason(&cluster, "old", "node node-2: the Go driver's daemon still serves");
    cluster.restart_container("old");
    assert_eq!(starts(&cluster), ["2", "1"]);
    assert_eq!(cluster.get("resourceclaimtemplate old"), template);

    cluster.run("kubectl delete pod old");
    cluster.wait_for(leftovers, str::is_empty);
    wait_for_links(&cluster);
    cluster.apply(&pod("again", "old", "node-2"));
    assert_eq!(channels_of(&cluster, "joiner"), channels_of(&cluster, "again"));
    end_everything(&cluster);
    cluster.run("helm uninstall gpu-dra -n gpu-dra; kubectl delete crd computedomains.resource.nvidia.com");
    assert_eq!(NODES.map(|node| cluster.run_on(node, "find /var/lib/kubelet/plugins -type f")), [""; 2]);
}
