use std::collections::{BTreeMap, BTreeSet};

use e2e::{Cluster, SIMULATED, program};
use serde_json::json;

const ON_DEMAND: &str = "--set featureGates.DynamicMIG=true";

fn cluster_with(profile: &str, gpus: u32, flags: &str) -> Cluster {
    Cluster::with(&format!("{SIMULATED} --set simulation.profile={profile},simulation.gpus={gpus} {flags}"))
}

/// What an operator would do with `nvidia-smi mig`.
fn partition(cluster: &Cluster, gpu: u32, partitions: &str) {
    cluster.run(&format!("{} mig /var/lib/gpu-sim --gpu {gpu} {partitions}", program("gpu-sim").display()));
}

/// What the simulated node's own `nvidia-smi` shows: each partition's GPU and profile, by its UUID.
fn on_the_cards(cluster: &Cluster) -> BTreeMap<String, (String, String)> {
    let listing =
        cluster.run("cd /var/lib/gpu-sim; LD_LIBRARY_PATH=$(echo usr/lib/*-gnu) usr/bin/nvidia-smi -L");
    let (mut gpu, mut partitions) = ("", BTreeMap::new());
    for words in listing.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        match words[..] {
            ["MIG", profile, .., uuid] => {
                drop(partitions.insert(uuid.trim_end_matches(')').into(), (gpu.into(), profile.into())))
            }
            [.., uuid] => gpu = uuid,
            [] => {}
        }
    }
    partitions
}

/// The one partition that a container sees, which has exactly its parent's node and its own two.
fn partition_in(cluster: &Cluster, container: &str) -> String {
    let uuids = cluster.uuids_in(container);
    assert!(
        matches!(&uuids[..], [gpu, partition] if gpu.starts_with("GPU-") && partition.starts_with("MIG-")),
        "{uuids:?}"
    );
    let nodes = cluster.exec(container, "cd /dev; ls nvidia[0-9]* nvidia-caps/* dri/* 2>/dev/null | tr -d 0-9; env | sed -n 's/^GPU_DRA.*=//p'");
    assert_eq!(nodes, format!("nvidia-caps/nvidia-cap\nnvidia-caps/nvidia-cap\nnvidia\n{}", uuids[1]));
    uuids[1].clone()
}

fn run_four_sizes(cluster: &Cluster) {
    cluster.run("kubectl apply -f deploy/mig/four-sizes.yaml");
    let uuids = ["small-a", "small-b", "medium", "large"]
        .map(|name| partition_in(cluster, &format!("four-sizes -c {name}")));
    let cards = on_the_cards(cluster);
    assert_eq!(
        uuids.each_ref().map(|uuid| cards[uuid].1.as_str()),
        ["1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb"]
    );
    assert_eq!(
        (
            BTreeSet::from_iter(&uuids).len(),
            BTreeSet::from_iter(uuids.iter().map(|uuid| &cards[uuid].0)).len()
        ),
        (4, 1)
    );
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn existing_partitions_of_one_a100_go_to_one_claim() {
    let cluster = cluster_with("a100", 3, "");
    // The first GPU has most of what is asked for, so only the constraint leads to the second.
    partition(&cluster, 0, "3g.20gb@4 1g.5gb 1g.5gb 1g.5gb");
    partition(&cluster, 1, "3g.20gb@4 2g.10gb 1g.5gb 1g.5gb");
    cluster.devices(9);
    run_four_sizes(&cluster);
    assert_eq!(on_the_cards(&cluster).len(), 8);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn on_demand_partitions_of_one_a100_go_to_one_claim() {
    let cluster = cluster_with("a100", 2, ON_DEMAND);
    (0..2).for_each(|gpu| partition(&cluster, gpu, ""));
    cluster.devices(50);
    run_four_sizes(&cluster);
    assert_eq!(on_the_cards(&cluster).len(), 0);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn on_demand_seven_pods_fill_an_h100_and_then_one_gets_it_whole() {
    let cluster = cluster_with("h100", 1, ON_DEMAND);
    cluster.run("kubectl apply -f deploy/mig/one-partition.yaml");
    let claims = json!([{"name": "gpu", "resourceClaimTemplateName": "one-partition"}]);
    let mut pods = vec!["one-partition".to_owned()];
    for name in (2..=7).map(|n| format!("small-{n}")) {
        cluster.start_pod(&name, |spec| spec["resourceClaims"] = claims.clone());
        pods.push(name);
    }
    let seen: BTreeSet<_> = pods.iter().map(|pod| partition_in(&cluster, pod)).collect();
    assert_eq!((seen.len(), &seen), (7, &on_the_cards(&cluster).into_keys().collect()));

    cluster.start_pod("whole", |_| {});
    let why = "kubectl get pod whole -o jsonpath='{.status.conditions[*].message}'";
    cluster.wait_for(why, |why| why.contains("cannot allocate all claims"));
    cluster.run(&format!("kubectl delete pods {}", pods.join(" ")));
    assert_eq!(cluster.exec("whole", "nvidia-smi -L | cut -c-3; ls /dev/dri | wc -l"), "GPU\n2");
    let mode = "cd /var/lib/gpu-sim; LD_LIBRARY_PATH=$(echo usr/lib/*-gnu) \
                usr/bin/nvidia-smi --query-gpu=mig.mode.current --format=csv,noheader,nounits";
    assert_eq!(cluster.run(mode), "Disabled");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn on_demand_partitions_need_counters_which_the_default_gates_drop_before_1_36() {
    let cluster = cluster_with("h100", 2, ON_DEMAND);
    if cluster.has_gate("DRAPartitionableDevices") {
        assert_eq!(
            cluster.devices(52).iter().filter(|device| device["consumesCounters"].is_array()).count(),
            52
        );
        return;
    }
    cluster.wait_for_log("turn on its feature gate DRAPartitionableDevices");
    assert_eq!(
        cluster.devices(2).iter().map(|device| &device["name"]).collect::<Vec<_>>(),
        ["gpu-0", "gpu-1"]
    );
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn declared_layouts_are_applied_and_wait_for_the_pod_that_is_in_the_way() {
    let quickly =
        r#"--set-json 'kubeletPlugin.containers.gpus.env=[{"name": "MIG_SETTLE_TIME", "value": "1"}]'"#;
    let layout =
        r#"--set mig.mode=apply --set-json 'mig.layout={"0": ["3g.40gb", "1g.10gb*2"], "1": "none"}'"#;
    let cluster = cluster_with("h100", 2, &format!("{layout} {quickly}"));
    cluster.run("kubectl apply -f deploy/mig/one-partition.yaml");
    let held = partition_in(&cluster, "one-partition");
    cluster.devices(4);

    cluster.run("kubectl annotate node node-1 gpu.nvidia.com/mig-layout=2g.20gb");
    cluster.wait_for("kubectl describe node node-1", |node| {
        node.contains("not yet repartitioned: claim default/one-partition")
    });
    cluster.devices(3);
    assert_eq!(on_the_cards(&cluster)[&held].1, "1g.10gb");

    cluster.delete_workloads();
    cluster.devices(6);
    let profiles: Vec<_> = on_the_cards(&cluster).into_values().map(|(_, profile)| profile).collect();
    cluster.run("kubectl annotate node node-1 gpu.nvidia.com/mig-layout-");
    assert_eq!(profiles, ["2g.20gb"; 6]);
}
