//! `gpu-dra status` must agree with the real scheduler.

use e2e::{Cluster, SIMULATED, program};
use serde_json::{Value, json};
use testkit::assert_has;

fn status(cluster: &Cluster) -> Value {
    serde_json::from_str(&cluster.run(&format!("{} status -o json", program("gpu-dra").display()))).unwrap()
}

/// A pod and its claim, both called `name`, for one device of a class.
fn ask(cluster: &Cluster, name: &str, class: &str, selector: &str) {
    let exactly = json!({"deviceClassName": class, "selectors": [{"cel": {"expression": selector}}]});
    cluster.apply(
        &json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}}),
    );
    cluster
        .start_pod(name, |spec| spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]));
}

/// The reason for a claim that the scheduler has given up on.
fn reason(cluster: &Cluster, name: &str) -> Value {
    let why = format!("kubectl get pod {name} -o jsonpath='{{.status.conditions[*].message}}'");
    cluster.wait_for(&why, |why| why.contains("cannot allocate all claims"));
    let status = status(cluster);
    status["pending"].as_array().unwrap().iter().find(|pending| pending["claim"] == name).unwrap()["reason"]
        .clone()
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_held_gpu_has_its_pod_and_the_waiting_claims_have_their_reasons() {
    let cluster = Cluster::with(&format!("{SIMULATED} --set simulation.gpus=1"));
    let at_least =
        |memory| format!("device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('{memory}')) >= 0");
    ask(&cluster, "first", "gpu.nvidia.com", &at_least("40Gi"));
    let uuids = cluster.uuids_in("first");
    let holding = &status(&cluster)["holdings"][0];
    assert_eq!([&holding["pods"], &holding["uuid"]], [&json!(["first"]), &json!(uuids[0])]);

    ask(&cluster, "second", "gpu.nvidia.com", &at_least("40Gi"));
    ask(&cluster, "huge", "gpu.nvidia.com", &at_least("1Ti"));
    assert_eq!([reason(&cluster, "second"), reason(&cluster, "huge")], ["allTaken", "noMatch"]);

    let path = program("").display().to_string();
    let tables = cluster.run(&format!("PATH={path}:$PATH kubectl gpu-dra status --context local"));
    assert_has(tables, "1 GPU, 1 held; 2 pending claims");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn on_demand_a_partition_in_the_only_place_of_a_larger_one_fragments_the_gpu() {
    let cluster = Cluster::with(&format!("{SIMULATED} --set simulation.gpus=1,featureGates.DynamicMIG=true"));
    let profile = |name| format!("device.attributes['gpu.nvidia.com'].profile == '{name}'");
    // The first goes to the end of the GPU, and stays while the second goes to its start, where alone a 4g fits.
    for (name, size) in [("end", "3g.40gb"), ("start", "1g.10gb")] {
        ask(&cluster, name, "mig.nvidia.com", &profile(size));
        cluster.uuids_in(name);
    }
    ask(&cluster, "large", "mig.nvidia.com", &profile("4g.40gb"));
    assert_eq!(reason(&cluster, "large"), "allTaken");

    cluster.run("kubectl delete pod/end resourceclaim/end");
    assert_eq!(reason(&cluster, "large"), "fragmented");
    let slots = status(&cluster)["gpus"][0]["slots"].as_array().unwrap().clone();
    assert_eq!((slots.len(), slots.iter().filter(|slot| slot["state"] == "held").count()), (8, 1));
}
