use serde_json::json;

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn with_pairs_and_gpu_0_taken_a_two_gpu_claim_gets_2_and_3() {
    let cluster = super::cluster();
    let devices = cluster.devices(4);
    let names_in = |pod| {
        let uuids = cluster.uuids_in(pod);
        let seen = devices
            .iter()
            .filter(|device| uuids.iter().any(|uuid| device["attributes"]["uuid"]["string"] == *uuid));
        let mut names: Vec<_> = seen.map(|device| device["name"].as_str().unwrap()).collect();
        names.sort_unstable();
        names
    };
    // The order of the GPUs follows those that are held, with a delay.
    testkit::wait_for(
        "an idle node's order",
        || cluster.published()[0]["name"].clone(),
        |name| *name == json!("gpu-0"),
    );
    cluster.start_pod("single", |_| {});
    assert_eq!(names_in("single"), ["gpu-0"]);
    cluster.run("kubectl apply -f deploy/placement/nvlink-pair.yaml");
    assert_eq!(names_in("nvlink-pair"), ["gpu-2", "gpu-3"]);
}
