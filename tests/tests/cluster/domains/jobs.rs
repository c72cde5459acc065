use serde_json::{Value, json};
use testkit::assert_has;

use super::*;

/// The requests that the chart's accounts have made so far.
fn requests(cluster: &Cluster) -> Vec<Value> {
    cluster.run("cat $STATE/audit.log").lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn two_domains_share_two_nodes_on_their_own_channels_and_end_without_a_trace() {
    let cluster = cluster_with("");
    let before = requests(&cluster).len();
    cluster.run("kubectl apply -f deploy/imex/compute-domain.yaml; kubectl wait --for jsonpath={.status.ready}=2 job/training --timeout=3m");
    let logs = "kubectl logs -l batch.kubernetes.io/job-name=training";
    cluster.wait_for(logs, |logs| {
        logs.matches("channel1536").count() == 2 && logs.matches("GB200").count() == 8
    });
    assert_eq!(start_job(&cluster, "other"), "channel1537");
    cluster.apply(&pod("third", "other", "node-1"));
    assert_eq!(channels_of(&cluster, "third"), "channel1537");
    assert_eq!(starts(&cluster), ["1", "1"], "no daemon starts for a job");

    let training = wait_for_status(&cluster, "training", "Ready Ready Ready");
    let address = cluster.run("kubectl -n gpu-dra get pods -l gpu-dra-component=imex --field-selector spec.nodeName=node-2 -o jsonpath={..podIP}");
    let [first, second] = [0, 1].map(|index| &training["status"]["nodes"][index]);
    let expected = json!({"name": "node-2", "ipAddress": address, "cliqueID": "00000000-0000-0000-0000-000000000001.1",
                          "index": 1 - first["index"].as_i64().unwrap(), "status": "Ready"});
    assert_eq!(second, &expected);
    let (template, key) =
        (cluster.get("resourceclaimtemplate training-channel"), "resource.nvidia.com/computeDomain");
    assert_eq!([&training, &template].map(|object| &object["metadata"]["finalizers"]), [&json!([key]); 2]);
    assert_eq!(
        template["metadata"]["labels"],
        json!({key: training["metadata"]["uid"], format!("{key}Target"): "Workload"})
    );

    let all = requests(&cluster);
    let by_nodes =
        |request: &&Value| request["user"]["username"].as_str().unwrap().ends_with("kubelet-plugin");
    assert!(all.iter().filter(by_nodes).all(|request| request["objectRef"]["resource"] != "computedomains"));
    let is_write = |request: &&Value| !["get", "list", "watch"].iter().any(|verb| request["verb"] == *verb);
    for write in all[before..].iter().filter(is_write) {
        assert!(!by_nodes(&write) || write["objectRef"]["resource"] == "resourceclaims", "{write}");
        assert!(by_nodes(&write) || write["responseStatus"]["code"] != 409, "{write}");
    }

    the_commands_and_metrics_show_them(&cluster);
    nothing_is_granted_on_a_users_word(&cluster, training["metadata"]["uid"].as_str().unwrap());

    // A deletion does not wait for the pods, but the channel does.
    cluster.run("kubectl delete computedomain training --timeout=1m; ! kubectl get resourceclaimtemplate training-channel");
    cluster.apply(&domain("late", "Single"));
    wait_for_reason(&cluster, "late", "it has no IMEX channel: all 3 are in use");
    cluster.run("kubectl delete job training");
    cluster.apply(&pod("late", "late", "node-2"));
    assert_eq!(channels_of(&cluster, "late"), "channel1536");
    end_everything(&cluster);
}

fn the_commands_and_metrics_show_them(cluster: &Cluster) {
    let status = cluster.run(&format!("{} status --by domain | tr -s ' '", program("gpu-dra").display()));
    assert_has(status, "default/training Ready 1536 2");
    assert_has(cluster.run("kubectl get computedomain training | tr -s ' '"), "training Ready 1536");
    let doctor = "kubectl -n gpu-dra exec daemonset/gpu-dra-kubelet-plugin -- gpu-dra doctor | tr -s ' '";
    assert_has(cluster.run(doctor), "ok compute-domains nvidia-imex is ready in clique");
    let scrape = |component, port| {
        let address = format!(
            "$(kubectl -n gpu-dra get pods -l gpu-dra-component={component} -o jsonpath={{.items[0].status.podIP}})"
        );
        cluster.run(&format!(
            "kubectl --kubeconfig /dev/null --server http://{address}:{port} get --raw /metrics"
        ))
    };
    let of_controller = scrape("controller", 8080);
    assert_has(&of_controller, r#"nvidia_dra_compute_domain_info{status="Ready"} 2"#);
    assert_has(&of_controller, r#"nvidia_dra_compute_domain_channels{state="free"} 1"#);
    assert_has(scrape("kubelet-plugin", 8081), "nvidia_dra_imex_daemon_failures_total 0");
}

fn nothing_is_granted_on_a_users_word(cluster: &Cluster, uid: &str) {
    let mut template = cluster.get("resourceclaimtemplate training-channel");
    template["metadata"] = json!({"name": "stolen", "namespace": "kube-public"});
    let mut thief = pod("thief", "stolen", "node-1");
    thief["metadata"]["namespace"] = "kube-public".into();
    let mut greedy = domain("greedy", "All");
    greedy["metadata"]["annotations"] = json!({"gpu.nvidia.com/imex-channel": "1536"});
    [template, thief, greedy, pod("greedy", "greedy", "node-2")]
        .iter()
        .for_each(|object| cluster.apply(object));

    wait_for_event(
        cluster,
        "thief",
        &format!("the namespace kube-public has no ComputeDomain with the UID {uid}"),
    );
    wait_for_reason(cluster, "greedy", "allChannelsNamespaces");
    cluster.wait_for("kubectl describe pod greedy", |pod| pod.contains("allChannelsNamespaces"));
    assert_eq!(
        cluster.get("computedomain greedy")["metadata"]["annotations"]["gpu.nvidia.com/imex-channel"],
        "1538"
    );
    let change = r#"kubectl patch computedomain greedy --type merge -p '{"spec": {"numNodes": 2}}'"#;
    assert_has(testkit::complaint_of(&mut cluster.command(change)), "cannot be changed");

    let as_controller =
        "kubectl --as system:serviceaccount:gpu-dra:gpu-dra-controller --dry-run=server -n gpu-dra";
    let refusal = testkit::complaint_of(
        &mut cluster.command(&format!("{as_controller} delete daemonset gpu-dra-imex")),
    );
    assert_has(refusal, "only the objects of ComputeDomains");
}
