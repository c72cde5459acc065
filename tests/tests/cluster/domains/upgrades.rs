use testkit::{assert_has, complaint_of};

use super::*;

const DAEMON_PODS: &str =
    "kubectl -n gpu-dra get pods -l gpu-dra-component=imex --sort-by .spec.nodeName -o name";

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn an_upgrade_replaces_each_daemon_only_without_a_job_and_an_uninstall_keeps_the_domains() {
    let mut cluster = cluster_with("");
    cluster.apply(&domain("job", "Single"));
    cluster.apply(&pod("job", "job", "node-2"));
    channels_of(&cluster, "job");
    let (before, policy) = (cluster.run(DAEMON_PODS), cluster.get("-n gpu-dra networkpolicy gpu-dra-imex"));
    let peers = json!([{"podSelector": {"matchLabels": {"gpu-dra-component": "imex"}}}]);
    assert_eq!([&policy["spec"]["ingress"][0]["from"], &policy["spec"]["egress"][0]["to"]], [&peers; 2]);

    // The value is unset now, and the domain keeps the feature on. Helm waits for the rollout.
    install(&mut cluster, "--set logVerbosity=5");
    let [idle, busy] = [0, 1].map(|index| before.lines().nth(index).unwrap());
    cluster.wait_for(DAEMON_PODS, |pods| !pods.contains(idle) && pods.lines().count() == 2);
    wait_for_links(&cluster);
    assert_has(cluster.run(DAEMON_PODS), busy);
    assert_eq!(starts(&cluster), ["2", "1"]);

    let uninstall = "helm uninstall gpu-dra -n gpu-dra";
    complaint_of(&mut cluster.command(uninstall));
    assert_has(cluster.run("kubectl -n gpu-dra logs job/gpu-dra-uninstall"), "default/job");
    cluster.run("kubectl delete pod job");
    cluster.wait_for(DAEMON_PODS, |pods| !pods.contains(busy) && pods.lines().count() == 2);
    wait_for_links(&cluster);
    assert_eq!(starts(&cluster), ["2", "2"]);

    cluster.run(uninstall);
    cluster.wait_for("kubectl -n gpu-dra get pods -o name", str::is_empty);
    let files = "find /var/lib/kubelet/plugins /var/lib/gpu-dra /run/gpu-dra /var/run/cdi -type f";
    assert_eq!(NODES.map(|node| cluster.run_on(node, files)), [""; 2]);
    assert_eq!(
        cluster.run("kubectl get -A configmaps,deviceclasses -l gpu.nvidia.com/imex-state -o name"),
        ""
    );
    assert!(!cluster.run("kubectl get nodes -o json").contains("gpu.nvidia.com/imex"));
    assert!(
        !cluster
            .run("kubectl get computedomain/job resourceclaimtemplate/job -o json")
            .contains("finalizers")
    );

    // A new release adopts the domain, and keeps to each namespace's limit.
    install(&mut cluster, "--set resources.computeDomains.maxChannelsPerNamespace=1");
    cluster.wait_for("kubectl get computedomain job -o json", |domain| domain.contains("finalizers"));
    cluster.apply(&domain("more", "Single"));
    wait_for_reason(&cluster, "more", "its namespace has 1 already");
    cluster.run("kubectl delete computedomains --all");
    cluster.wait_for("kubectl get resourceclaimtemplates -o name", str::is_empty);
    end_everything(&cluster);

    install(&mut cluster, "");
    // Without any domain, the feature is off.
    cluster.wait_for(DAEMON_PODS, str::is_empty);
    cluster.run("! kubectl -n gpu-dra get configmap imex-serving");
    cluster.run("kubectl get crd computedomains.resource.nvidia.com");
}
