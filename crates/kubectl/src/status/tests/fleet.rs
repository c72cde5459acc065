use super::*;

fn withheld(node: &str, gpus: &[(&str, &str, &str)]) -> Value {
    let entry = |(name, state, reason): &(&str, &str, &str)| json!({"name": name, "product": "H100", "state": state, "reason": reason});
    let list = Value::from_iter(gpus.iter().map(entry)).to_string();
    json!({"metadata": {"name": node, "annotations": {"gpu.nvidia.com/withheld": list}}})
}

fn fleet(nodes: u32) -> Scene {
    let h100 = |number| {
        let mut device = gpu(number);
        device["attributes"]["productName"] = json!({"string": "H100"});
        device
    };
    let mut scene =
        (0..nodes).fold(Scene::default(), |scene, node| scene.node(&format!("n{node:04}"), (0..8).map(h100)));
    scene = scene.held(&["n0000/gpu-0", "n0000/gpu-1"]);
    let data = json!({"uuid": "GPU-0", "memoryUsedMiB": 2048, "idleSince": "2026-01-01T00:00:00Z"});
    scene.claims[0]["status"]["devices"] =
        json!([{"driver": DRIVER_NAME, "pool": "n0000", "device": "gpu-0", "data": data}]);
    scene.nodes = vec![
        withheld(
            "n0001",
            &[("gpu-7", "unhealthy", "XID 79"), ("gpu-8", "excluded", "by hand"), ("gpu-9", "later", "new")],
        ),
        withheld("dark", &[("gpu-0", "maintenance", "an upgrade"), ("gpu-1", "maintenance", "an upgrade")]),
        json!({"metadata": {"name": "n0002"}, "spec": {"unschedulable": true}}),
        json!({"metadata": {"name": "n0003"}, "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
    ];
    scene
}

#[test]
fn a_thousand_nodes_fit_a_screen() {
    let expected = "\
MODEL  TOTAL  FREE  HELD  IDLE  UNHEALTHY  MAINTENANCE  UNAVAILABLE
H100   8004   7981  2     1     1          11           9

PROBLEM         GPUS  NODES        REASON
unhealthy       1     n0001/gpu-7  XID 79
unavailable     8     n0003        its Node is not ready
unavailable     1     n0001/gpu-9  new
in maintenance  2     dark         an upgrade
in maintenance  8     n0002        its Node is cordoned
excluded        1     n0001/gpu-8  by hand

8004 GPUs, 7981 free, 2 held, 1 unhealthy, 9 unavailable, 10 in maintenance, 1 excluded; 0 pending claims
";
    assert_eq!(fleet(1000).report_by(&[], &[]).1, expected);
}

#[test]
fn a_long_queue_is_cut_unless_it_is_asked_for() {
    let pending = vec![json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": "mig"}}]}); 100];
    let lines = |by| fleet(4).report_by(by, &pending).1;
    testkit::assert_has(lines(&[]), "and 85 more, which --by claim shows");
    assert_eq!(lines(&[Detail::Claim]).matches("no match").count(), 100);
}

#[test]
fn the_details_have_each_node_namespace_and_holder() {
    let text = fleet(4).report_by(&[Detail::Node, Detail::Namespace, Detail::Claim], &[]).1;
    let text = testkit::single_spaced(&text);
    for row in [
        "\nn0000 8 6 2 1 0 0 0\n",
        "\ndark 2 0 0 0 0 2 0\n",
        "\nteam 2 2 1 160.0Gi 2.0Gi 0\n",
        "team/claim-0 exclusive 80.0Gi 2.0Gi ",
    ] {
        testkit::assert_has(&text, row);
    }
}

#[test]
fn a_node_whose_slices_are_gone_is_a_problem_if_a_label_or_a_claim_shows_its_gpus() {
    let mut scene = fleet(4).held(&["claimed/gpu-0"]);
    let labelled = |name| json!({"metadata": {"name": name, "labels": {"nvidia.com/gpu.present": "true"}}});
    scene.nodes.extend([labelled("labelled"), labelled("n0000"), json!({"metadata": {"name": "plain"}})]);
    let text = testkit::single_spaced(&scene.report_by(&[], &[]).1);
    testkit::assert_has(text, "REASON\nsilent node ? claimed, labelled its plugin publishes nothing");
}
