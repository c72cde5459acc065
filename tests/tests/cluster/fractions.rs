//! Consumable shares, counted by the real scheduler.

use std::collections::BTreeMap;

use e2e::{Cluster, SIMULATED, program};
use serde_json::json;
use testkit::assert_has;

use crate::sharing::{DAEMON_PID, ask_daemon, settings};

const TEAMS: [&str; 4] =
    ["-n team-a fraction", "-n team-b fraction", "-n team-c fraction", "-n team-d fraction"];
const VARIABLES: &str = "env | grep ^CUDA_MPS | sort";

fn flags(more: &str) -> String {
    format!("{SIMULATED} --set simulation.gpus=2,consumableShares=memory,mps.enabled=true,{more}")
}

/// Starts the example, and returns the three pods that share a GPU, and the fourth.
fn start_teams(cluster: &Cluster) -> ([&'static str; 3], &'static str) {
    cluster.run("kubectl apply -f deploy/sharing/fractions.yaml");
    let mut by_gpu = BTreeMap::<_, Vec<_>>::new();
    TEAMS.into_iter().for_each(|pod| by_gpu.entry(cluster.uuids_in(pod)).or_default().push(pod));
    match Vec::from_iter(by_gpu.values().map(Vec::as_slice))[..] {
        [&[a, b, c], &[alone]] | [&[alone], &[a, b, c]] => ([a, b, c], alone),
        _ => panic!("{by_gpu:?}"),
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn three_namespaces_share_a_gpu_and_the_fourth_gets_the_next_without_mps_and_with_it() {
    let mut cluster = Cluster::with(&flags("mps.forShares=off"));
    let before = settings(&cluster, 2);
    let ([first, ..], _) = start_teams(&cluster);
    assert_eq!((cluster.exec(first, VARIABLES), settings(&cluster, 2)), (String::new(), before.clone()));
    assert_eq!(cluster.reported("fraction").len(), 4);
    let status = cluster.run(&format!("{} status", program("gpu-dra").display()));
    assert!(status.contains("2 GPUs, 2 partly held") && !status.contains("placeholder"), "{status}");
    cluster.run("kubectl -n gpu-dra exec daemonset/gpu-dra-kubelet-plugin -c gpus -- gpu-dra doctor");
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();

    cluster.install(&flags("mps.forShares=multi-user,mps.shareAcrossNamespaces=true"));
    let (sharers, alone) = start_teams(&cluster);
    let daemon = cluster.exec(sharers[0], DAEMON_PID);
    assert_has(cluster.run(&format!("ps -o args= {daemon}")), "nvidia-cuda-mps-control -f -M");
    for pod in TEAMS {
        assert_eq!(
            cluster.exec(pod, VARIABLES),
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=31\nCUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=24576M\nCUDA_MPS_PIPE_DIRECTORY=/tmp/nvidia-mps"
        );
        assert_eq!(cluster.exec(pod, DAEMON_PID) == daemon, pod != alone, "{pod}");
    }
    let during = settings(&cluster, 2);
    assert_eq!(during, ["compute mode Exclusive_Process, time slice Default"; 2]);

    // Neither a monitor nor a sharer disturbs those that stay.
    cluster.run("kubectl apply -f deploy/sharing/admin-access.yaml");
    assert_eq!(cluster.uuids_in("-n gpu-monitor monitor").len(), 2);
    assert_eq!(cluster.exec("-n gpu-monitor monitor", VARIABLES), "");
    cluster.run(&format!(
        "kubectl delete pod {} --wait=false; kubectl delete pod -n gpu-monitor monitor",
        sharers[0]
    ));
    cluster.wait_for("ls /var/run/cdi", |specs| specs.matches("claim").count() == 3);
    assert_eq!((cluster.exec(sharers[1], DAEMON_PID), settings(&cluster, 2)), (daemon, during));
    assert_eq!(ask_daemon(&cluster, sharers[1], "get_default_active_thread_percentage"), "100.0");

    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
    assert_eq!(settings(&cluster, 2), before);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_class_that_selects_any_device_of_the_driver_gets_no_placeholder() {
    let cluster = Cluster::with(&flags("mps.forShares=off"));
    let has_placeholders = cluster.version() < (35, 0);
    cluster.devices(if has_placeholders { 4 } else { 2 });
    let selectors = json!([{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]);
    cluster.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "any"}, "spec": {"selectors": selectors}}));
    let start_pod = |name: &str, tolerations| {
        let request =
            json!({"name": "gpu", "exactly": {"deviceClassName": "any", "tolerations": tolerations}});
        cluster.apply(
            &json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": {"devices": {"requests": [request]}}}),
        );
        cluster.start_pod(name, |spec| {
            spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}])
        });
    };
    start_pod("plain", json!([]));
    assert_eq!(cluster.uuids_in("plain").len(), 1);

    // The same happens to any claim on a cluster without device taints.
    if has_placeholders {
        start_pod("tolerant", json!([{"operator": "Exists"}]));
        cluster.wait_for("kubectl describe pod tolerant", |pod| {
            pod.contains("a placeholder of gpu.nvidia.com is no GPU")
        });
        assert!(cluster.get("resourceclaim tolerant")["status"]["allocation"].is_null());
    }
    cluster.run("kubectl delete deviceclass any");
}

/// Before 1.36.2, the scheduler would forget the counters of a shared partition, and put the small one inside it.
#[test]
#[ignore = "needs the cluster: run hack/test"]
fn on_demand_partitions_never_overlap_and_one_runs_mps() {
    let cluster = Cluster::with(&flags("simulation.gpus=1,featureGates.DynamicMIG=true"));
    let before = settings(&cluster, 1);
    cluster.run("kubectl apply -f deploy/sharing/mps-on-mig.yaml");
    let uuids = cluster.uuids_in("mps-on-mig-a");
    cluster.run("kubectl apply -f deploy/mig/one-partition.yaml");
    assert_eq!(cluster.uuids_in("mps-on-mig-b"), uuids);
    assert_eq!(cluster.reported("mps-on-mig"), [json!({"parentUUID": uuids[0], "uuid": uuids[1]})]);
    let limits = "get_default_active_thread_percentage\nget_default_device_pinned_mem_limit 0";
    assert_eq!(ask_daemon(&cluster, "mps-on-mig-b", limits), "50.0\n16G");
    let daemon = cluster.exec("mps-on-mig-a", DAEMON_PID);
    assert_has(
        cluster.run(&format!("cat /proc/{daemon}/environ")),
        format!("CUDA_VISIBLE_DEVICES={}\0", uuids[1]),
    );

    assert_ne!(cluster.uuids_in("one-partition")[1], uuids[1]);
    assert_eq!(settings(&cluster, 1), before, "the parent's compute mode would bind its other partitions");
    let is_shared = cluster.published().iter().any(|device| device["allowMultipleAllocations"] == true);
    assert_eq!(is_shared, cluster.version() >= (36, 2));
    if !is_shared {
        cluster.wait_for_log("partitionable devices are not published as shares");
    }

    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
    assert_eq!(settings(&cluster, 1), before);
}
