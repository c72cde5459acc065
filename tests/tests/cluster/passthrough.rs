use std::collections::BTreeSet;

use e2e::{Cluster, SIMULATED};
use serde_json::{Value, json};
use testkit::{assert_has, wait_for};

fn cluster_with(gpus: u32, gates: &[&str]) -> Cluster {
    let gates = String::from_iter(gates.iter().map(|gate| format!(",featureGates.{gate}=true")));
    Cluster::with(&format!(
        "{SIMULATED} --set simulation.gpus={gpus},featureGates.PassthroughSupport=true{gates}"
    ))
}

/// A pod, and a claim of the same name.
fn workload(name: &str, devices: Value) -> [Value; 2] {
    let container =
        json!({"name": "main", "image": "debian:stable-slim", "resources": {"claims": [{"name": "own"}]}});
    let spec = json!({"resourceClaims": [{"name": "own", "resourceClaimName": name}], "containers": [container],
        "terminationGracePeriodSeconds": 0});
    [
        json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": devices}}),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
    ]
}

fn one_of(class: &str) -> Value {
    json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": class}}]})
}

fn names(cluster: &Cluster, resource: &str, is_wanted: impl Fn(&Value) -> bool) -> Vec<String> {
    let items = cluster.get(resource)["items"].take();
    let wanted = items.as_array().unwrap().iter().filter(|item| is_wanted(item));
    wanted.map(|item| item["metadata"]["name"].as_str().unwrap().into()).collect()
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn claims_for_vfio_a_whole_gpu_and_a_partition_that_race_for_one_gpu_take_turns() {
    let cluster = cluster_with(1, &["DynamicMIG"]);
    let has_counters = cluster.has_gate("DRAPartitionableDevices");
    let classes = [("vfio", "vfio.gpu.nvidia.com"), ("whole", "gpu.nvidia.com"), ("part", "mig.nvidia.com")];
    let classes = &classes[..if has_counters { 3 } else { 2 }];
    wait_for(
        "both forms",
        || cluster.published(),
        |devices| devices.iter().any(|own| own["name"] == "gpu-vfio-0"),
    );
    let items = Vec::from_iter(classes.iter().flat_map(|(name, class)| workload(name, one_of(class))));
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));

    let mut served = BTreeSet::new();
    while served.len() < classes.len() {
        let running = || {
            let allocated =
                names(&cluster, "resourceclaims", |claim| claim["status"]["allocation"].is_object());
            assert!(allocated.len() <= 1 || !has_counters, "the scheduler has allocated {allocated:?}");
            let running = names(&cluster, "pods", |pod| pod["status"]["phase"] == "Running");
            assert!(running.len() <= 1, "{running:?} run at once");
            running
        };
        let name = wait_for("the next pod", running, |running| !running.is_empty()).remove(0);
        let nodes = cluster.exec(&name, "cd /dev; ls -d nvidia0 nvidia-caps vfio/* 2>/dev/null | xargs");
        let expected = [("vfio", "vfio/40"), ("whole", "nvidia0"), ("part", "nvidia-caps nvidia0")];
        assert!(expected.contains(&(&name, &nodes)), "{name} has {nodes}");
        assert_eq!(running(), std::slice::from_ref(&name));
        cluster.run(&format!("kubectl delete pod,resourceclaim {name}"));
        served.insert(name);
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_pod_finds_its_gpu_as_kubevirt_does_and_a_pair_gets_its_fabric_partition() {
    let cluster = cluster_with(4, &["DeviceMetadata", "FabricManagerPartitioning"]);
    let has_partitions = |devices: &Vec<Value>| {
        devices.iter().filter(|own| own["attributes"]["partition2"].is_object()).count() == 8
    };
    wait_for("the partitions", || cluster.published(), has_partitions);
    cluster.run("kubectl apply -f deploy/passthrough/one-gpu.yaml");
    // Before 1.36, the scheduler tries the slices in any order.
    let gpu = cluster.exec("vfio", "ls /dev/vfio | head -1").parse::<usize>().unwrap() - 40;
    assert_eq!(
        cluster.exec("vfio", "ls /dev/vfio | xargs; ls /dev | grep -c nvidia || true"),
        format!("4{gpu} vfio\n0")
    );
    let file = cluster.exec(
        "vfio",
        "cat /var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpu/gpu/*-metadata.json",
    );
    let request = &serde_json::from_str::<Value>(&file).unwrap()["requests"][0];
    let address = &request["devices"][0]["attributes"]["resource.kubernetes.io/pciBusID"]["string"];
    let own =
        cluster.published().into_iter().find(|device| device["name"] == format!("gpu-vfio-{gpu}")).unwrap();
    assert_eq!(
        (&request["name"], address),
        (&json!("gpu"), &own["attributes"]["resource.kubernetes.io/pciBusID"]["string"])
    );

    // The pairs are GPUs 0 and 2, and GPUs 1 and 3. Only one of them is still whole.
    let request = json!({"name": "gpus", "exactly": {"deviceClassName": "vfio.gpu.nvidia.com", "count": 2}});
    let pair =
        json!({"requests": [request], "constraints": [{"matchAttribute": "gpu.nvidia.com/partition2"}]});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": workload("pair", pair)}));
    assert_eq!(cluster.exec("pair", "ls /dev/vfio | xargs"), ["41 43", "40 42"][gpu % 2]);
    let state = "grep ^fabric-manager /var/lib/gpu-sim/gpu-sim/state";
    assert_eq!(cluster.run(state).split_whitespace().skip(2).count(), 2, "two partitions are active");
    let status = cluster.run(&format!("{} status -o json", e2e::program("gpu-dra").display()));
    let states = serde_json::from_str::<Value>(&status).unwrap()["gpus"].take();
    let mut states =
        Vec::from_iter(states.as_array().unwrap().iter().map(|gpu| gpu["state"].as_str().unwrap()));
    states.sort_unstable();
    assert_eq!(states, ["free", "held", "held", "held"]);
    assert_has(status, r#""vfio": 1"#);

    cluster.delete_workloads();
    cluster.wait_for(state, |line| line.trim() == "fabric-manager running");
    wait_for("the GPUs' return", || cluster.published(), has_partitions);
}
