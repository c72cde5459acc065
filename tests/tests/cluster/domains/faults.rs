use super::*;

const IMEX_PODS: &str = "kubectl -n gpu-dra get pods -l gpu-dra-component=imex";

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_crash_a_new_address_a_new_controller_and_a_lost_node_each_end_in_the_right_state() {
    let cluster = cluster_with("");
    assert_eq!(start_job(&cluster, "job"), "channel1536");
    let before = wait_for_status(&cluster, "job", "Ready Ready Ready");
    let node_2 = |domain: &Value, field: &str| domain["status"]["nodes"][1][field].clone();
    let simulate = |flags: &str| {
        cluster.run_on("node-2", &format!("{} imex /var/lib/gpu-sim {flags}", program("gpu-sim").display()))
    };

    // The daemon crashes, and takes long enough to come back for the status to show it.
    simulate("--start-delay 6000 --crash");
    wait_for_event(
        &cluster,
        "job",
        "default/job is not ready: node node-2: nvidia-imex has ended (exit status: 1): Internal error",
    );
    wait_for_event(&cluster, "node-2", "Restart the multi-node jobs that ran on this node");
    simulate("--start-delay 0");
    wait_for_links(&cluster);
    assert_eq!(wait_for_status(&cluster, "job", "Ready Ready Ready")["status"], before["status"]);
    assert_eq!(starts(&cluster), ["1", "2"]);

    // The pod gets a new address while no controller runs, and a domain comes and another goes meanwhile.
    cluster.apply(&domain("gone", "Single"));
    wait_for_status(&cluster, "gone", "Ready");
    cluster.run("kubectl -n gpu-dra scale deployment gpu-dra-controller --replicas 0");
    cluster.wait_for("kubectl -n gpu-dra get pods -l gpu-dra-component=controller -o name", str::is_empty);
    cluster.run(&format!("{} --field-selector spec.nodeName=node-2", IMEX_PODS.replace("get", "delete")));
    cluster.run("kubectl delete computedomain gone --wait=false");
    cluster.apply(&domain("new", "Single"));
    // node-2 is lost below, and the controller would take a minute to leave it.
    cluster.run("kubectl cordon node-2; kubectl -n gpu-dra scale deployment gpu-dra-controller --replicas 1");
    cluster.wait_for(
        "kubectl -n gpu-dra get pods -l gpu-dra-component=controller -o jsonpath={..nodeName}",
        |node| node.trim() == "node-1",
    );
    cluster.run("kubectl uncordon node-2");
    let moved =
        |domain: &Value| ![node_2(&before, "ipAddress"), "".into()].contains(&node_2(domain, "ipAddress"));
    let after = wait_for("the new address", || cluster.get("computedomain job"), moved);
    assert_eq!(node_2(&after, "index"), node_2(&before, "index"));
    wait_for_links(&cluster);
    assert_eq!(starts(&cluster), ["1", "3"]);
    assert_eq!(start_job(&cluster, "new"), "channel1538");
    cluster.apply(&pod("more", "job", "node-2"));
    assert_eq!(channels_of(&cluster, "more"), "channel1536");
    cluster.wait_for("kubectl get computedomains,resourceclaimtemplates -o name", |names| {
        !names.contains("gone")
    });

    a_lost_node_keeps_the_channels_that_it_may_hold(&cluster);
    end_everything(&cluster);
}

fn a_lost_node_keeps_the_channels_that_it_may_hold(cluster: &Cluster) {
    cluster.apply(&domain("filler", "Single"));
    wait_for_status(cluster, "filler", "Ready");
    cluster.control("node-2", "stop-node");
    wait_for_status(cluster, "job", "NotReady Ready NotReady");
    wait_for_reason(cluster, "job", "node node-2: it is unreachable");

    cluster.run("kubectl delete pods job-node-1 job-node-2 more --force; kubectl delete computedomain job");
    cluster.apply(&domain("next", "Single"));
    wait_for_reason(cluster, "next", "repair or delete the node node-2, which may still hold one");

    cluster.run("kubectl delete node node-2");
    let slots = "kubectl -n gpu-dra get configmaps -l gpu.nvidia.com/imex-state=clique -o jsonpath={..data}";
    cluster.wait_for(slots, |slots| slots.contains("node-1") && !slots.contains("node-2"));
    cluster.apply(&pod("next", "next", "node-1"));
    assert_eq!(channels_of(cluster, "next"), "channel1536");

    cluster.run("kubectl delete pods -A --force --field-selector spec.nodeName=node-2");
    cluster.control("node-2", "start-node");
    wait_for_links(cluster);
    assert_eq!(starts(cluster)[0], "1");
}
