//! Manifests that were written for the device plugin.
//!
//! These run before `doctor`'s stand-in for it, after which the node keeps `nvidia.com/gpu` in its status.

use e2e::{Cluster, SIMULATED};
use serde_json::json;

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn extended_resources_give_a_gpu_and_a_partition_of_the_named_profile() {
    let cluster = Cluster::with(SIMULATED);
    cluster.simulate("mig", "--gpu 0 3g.40gb@4 1g.10gb+me 1g.10gb");
    let devices = cluster.devices(10);
    cluster.run(
        "kubectl apply -f deploy/extended-resources
         sed 's/1g.10gb/&.me/; s/extended-mig/media/' deploy/extended-resources/mig.yaml | kubectl apply -f -",
    );
    let seen = ["extended-gpu", "extended-mig", "media"].map(|pod| {
        let uuid = cluster.uuids_in(pod).pop().unwrap();
        let device = devices.iter().find(|device| device["attributes"]["uuid"]["string"] == uuid).unwrap();
        json!(["type", "profile"].map(|name| &device["attributes"][name]["string"]))
    });
    assert_eq!(json!(seen), json!([["gpu", null], ["mig", "1g.10gb"], ["mig", "1g.10gb+me"]]));

    // Kubernetes 1.34 never frees such a claim if it is deleted before its pod has gone.
    cluster.run("kubectl delete pods --all");
    cluster.wait_for("kubectl get resourceclaims -o name", str::is_empty);
    cluster.assert_no_claim_is_left();
    cluster.simulate("mig", "--gpu 0 --off");
    cluster.devices(8);
}
