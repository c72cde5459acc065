//! The core: these also run on a cluster with the default feature gates.

use std::collections::BTreeSet;
use std::process::Command;

use e2e::{Cluster, SIMULATED, add_dlopen, copy, repository, test_root};
use serde_json::{Value, json};
use testkit::{assert_has, names_in, stdout_of};

/// The UUIDs of what the scheduler gave to a request of the claims that have `name` in theirs, sorted.
fn allocated(cluster: &Cluster, name: &str, request: &str) -> Vec<String> {
    let (devices, claims) = (cluster.devices(8), cluster.get("resourceclaims -A"));
    let claims = claims["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|c| c["metadata"]["name"].as_str().unwrap().contains(name));
    let results =
        claims.flat_map(|claim| claim["status"]["allocation"]["devices"]["results"].as_array().unwrap());
    let uuid = |result: &Value| {
        let device = devices.iter().find(|device| device["name"] == result["device"]).unwrap();
        device["attributes"]["uuid"]["string"].as_str().unwrap().to_owned()
    };
    BTreeSet::from_iter(results.filter(|result| result["request"] == request).map(uuid)).into_iter().collect()
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn every_example_runs_and_sees_exactly_what_it_was_allocated() {
    let cluster = Cluster::with(SIMULATED);
    let examples =
        ["admin-access.yaml", "first-available.yaml", "one-gpu.yaml", "several-gpus.yaml", "shared-gpu.yaml"];
    assert_eq!(names_in(repository("deploy/examples")), examples, "each example needs a row below");
    assert_eq!(
        names_in(repository("deploy/mig")),
        ["four-sizes.yaml", "one-partition.yaml"],
        "each needs a test in mig.rs"
    );
    assert_eq!(
        names_in(repository("deploy/imex")),
        ["compute-domain.yaml", "multi-node-job.yaml"],
        "each needs a test"
    );
    for (directory, files) in [
        ("extended-resources", &["gpu.yaml", "mig.yaml"][..]),
        ("placement", &["nvlink-pair.yaml"]),
        (
            "sharing",
            &[
                "admin-access.yaml",
                "fractions.yaml",
                "mps-on-mig.yaml",
                "mps.yaml",
                "power.yaml",
                "time-slicing.yaml",
            ],
        ),
    ] {
        assert_eq!(names_in(repository("deploy").join(directory)), files, "each needs a test");
    }
    // Alone first, while a pair on one PCIe root is sure to be free. Together they fill the node.
    cluster.run("kubectl apply -f deploy/examples/several-gpus.yaml");
    cluster.uuids_in("several-gpus -c train");
    cluster.run("kubectl apply -f deploy/examples");

    let mut owned = BTreeSet::new();
    for (container, claim, request, count) in [
        ("one-gpu-a", "one-gpu-a", "gpu", 1),
        ("one-gpu-b", "one-gpu-b", "gpu", 1),
        ("several-gpus -c train", "several-gpus", "train", 2),
        ("several-gpus -c evaluate", "several-gpus", "evaluate", 1),
        ("first-available", "first-available", "gpu/two-small", 2),
        ("shared-gpu-a -c first", "shared-gpu", "gpu", 1),
        ("shared-gpu-a -c second", "shared-gpu", "gpu", 1),
        ("shared-gpu-b", "shared-gpu", "gpu", 1),
    ] {
        let seen = cluster.uuids_in(container);
        assert_eq!((seen.len(), &seen), (count, &allocated(&cluster, claim, request)), "{container}");
        assert_eq!(cluster.exec(container, "env | sed -n 's/^GPU_DRA_UUID_.*=//p' | sort"), seen.join("\n"));
        owned.extend(seen);
    }
    assert_eq!(owned.len(), 8, "two claims got the same GPU");
    assert_eq!(cluster.uuids_in("-n gpu-monitor monitor"), Vec::from_iter(owned));

    // The claim stays prepared for the pod that is left.
    cluster.run("kubectl delete pod shared-gpu-a");
    assert_has(cluster.run("cat /var/run/cdi/*claim*"), &cluster.uuids_in("shared-gpu-b")[0]);
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_ninth_claim_on_eight_gpus_waits_for_a_free_one() {
    let cluster = Cluster::with(SIMULATED);
    (1..=8).for_each(|n| cluster.start_pod(&format!("pod-{n}"), |_| {}));
    let uuids: Vec<_> = (1..=8).map(|n| cluster.uuids_in(&format!("pod-{n}"))).collect();
    assert_eq!(BTreeSet::from_iter(uuids.concat()).len(), 8);

    cluster.start_pod("ninth", |_| {});
    let why = "kubectl get pod ninth -o jsonpath='{.status.phase} {.status.conditions[*].message}'";
    cluster.wait_for(why, |why| why.starts_with("Pending") && why.contains("cannot allocate all claims"));
    cluster.run("kubectl delete pod pod-3");
    assert_eq!(cluster.uuids_in("ninth"), uuids[2]);

    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn an_unchanged_image_finds_the_driver_and_keeps_its_variables() {
    let cluster = Cluster::with(SIMULATED);
    let root = tempfile::tempdir().unwrap();
    copy(&test_root("base"), root.path());
    add_dlopen(root.path());
    let own = ["PATH=/app/bin:/usr/bin:/usr/sbin", "LD_LIBRARY_PATH=/app/lib", "NVIDIA_VISIBLE_DEVICES=all"];
    stdout_of(
        Command::new(repository("hack/cluster"))
            .args(["image", "localhost/app:1"])
            .arg(root.path())
            .args(own),
    );

    cluster.start_pod("app", |spec| {
        spec["resourceClaims"].as_array_mut().unwrap().push(json!({"name": "second", "resourceClaimTemplateName": "gpu"}));
        spec["containers"] = json!([
            {"name": "main", "image": "localhost/app:1", "resources": {"claims": [{"name": "gpu"}, {"name": "second"}]},
             "securityContext": {"runAsUser": 1000, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}}},
            {"name": "sidecar", "image": "localhost/app:1"},
        ]);
    });
    assert_eq!(cluster.uuids_in("app -c main").len(), 2);
    assert_eq!(
        cluster.exec("app -c main", "dlopen libcuda.so.1"),
        "/usr/local/nvidia/lib64/libcuda.so.1 cuInit=0"
    );
    let variables = cluster.exec(
        "app -c main",
        "echo $PATH $LD_LIBRARY_PATH $NVIDIA_VISIBLE_DEVICES; env | grep -c GPU_DRA_UUID",
    );
    assert_eq!(variables, "/app/bin:/usr/bin:/usr/sbin /app/lib void\n2");
    assert_eq!(cluster.exec("app -c sidecar", "ls /dev /usr/bin | grep -c nvidia || true"), "0");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn helm_test_sees_a_gpu_and_leaves_nothing() {
    let cluster = Cluster::with(SIMULATED);
    assert_has(cluster.run("helm test gpu-dra -n gpu-dra --logs --timeout 2m"), "GPU 0: NVIDIA H100");
    cluster.wait_for("kubectl -n gpu-dra get pods,resourceclaimtemplates,resourceclaims -o name", |left| {
        !left.contains("gpu-dra-test")
    });
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_slices_come_back_after_a_kubelet_restart() {
    let cluster = Cluster::with(SIMULATED);
    let devices = cluster.devices(8);
    let uid = "kubectl get resourceslices -o jsonpath='{.items[*].metadata.uid}'";
    let before = cluster.run(uid);
    cluster.restart("kubelet");
    cluster.wait_for(uid, |now| !now.is_empty() && now != before);
    assert_eq!(cluster.devices(8), devices);

    cluster.start_pod("after", |_| {});
    assert_eq!(cluster.uuids_in("after").len(), 1);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_claim_whose_parameters_came_with_spaces_and_unsorted_keys_gets_its_status() {
    let cluster = Cluster::with(SIMULATED);
    let parameters = r#"{"kind": "GpuConfig", "apiVersion": "resource.nvidia.com/v1beta1"}"#;
    let devices = json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}],
        "config": [{"opaque": {"driver": "gpu.nvidia.com", "parameters": "raw"}}]});
    let claim = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "raw-json"}, "spec": {"devices": devices}});
    let claim = claim.to_string().replace(r#""raw""#, parameters);
    cluster.run(&format!("echo '{claim}' | kubectl create --raw /apis/resource.k8s.io/v1/namespaces/default/resourceclaims -f -"));
    cluster.start_pod("a", |spec| {
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "raw-json"}])
    });
    assert_eq!(cluster.reported("raw-json"), [json!({"uuid": cluster.uuids_in("a")[0]})]);
}
