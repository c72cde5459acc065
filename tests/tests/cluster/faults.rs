//! Faults, restarts and the takeover under real pods.

use e2e::{Cluster, SIMULATED, program};
use serde_json::{Value, json};
use testkit::{assert_has, complaint_of, wait_for};

const PLUGIN: &str = "kubectl -n gpu-dra get pods -l gpu-dra-component=kubelet-plugin";
const STATE: &str = "/var/lib/kubelet/plugins/gpu.nvidia.com";

fn sim(cluster: &Cluster, command: &str, arguments: &str) {
    cluster.run(&format!("{} {command} /var/lib/gpu-sim {arguments}", program("gpu-sim").display()));
}

/// A pod's name for its one device, such as `gpu-0`.
fn device_of(cluster: &Cluster, pod: &str) -> String {
    let variable = cluster.exec(pod, "env | grep GPU_DRA_UUID_");
    variable["GPU_DRA_UUID_".len()..].split('=').next().unwrap().to_lowercase().replace('_', "-")
}

/// It runs with the default feature gates of 1.34 too, where there are neither taints nor health in a pod's status.
#[test]
#[ignore = "needs the cluster: run hack/test"]
fn an_unhealthy_gpu_shows_in_its_pod_an_event_and_a_metric_and_gets_no_other_pod() {
    let cluster = Cluster::with(SIMULATED);
    let has_taints = cluster.has_gate("DRADeviceTaints");
    cluster.devices(8);
    // The kubelet of 1.34 shows health only for a claim that has the same name inside the pod.
    let start_pod = |name: &str| {
        let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]);
        cluster.apply(
            &json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": {"devices": {"requests": requests}}}),
        );
        cluster.start_pod(name, |spec| {
            spec["resourceClaims"] = json!([{"name": name, "resourceClaimName": name}]);
            spec["containers"][0]["resources"]["claims"] = json!([{"name": name}]);
        });
    };
    start_pod("a");
    assert_eq!(device_of(&cluster, "a"), "gpu-0");
    sim(&cluster, "xid", "--gpu 0 48");
    sim(&cluster, "lose", "--gpu 1");

    let on_offer = || -> Vec<Value> {
        cluster.published().into_iter().filter(|device| device["taints"].is_null()).collect()
    };
    wait_for("the offer", on_offer, |devices| devices.len() == 6);
    // A scan may leave the lost GPU out before it has its taint.
    wait_for("the taints", || cluster.published().len(), |count| *count == if has_taints { 8 } else { 6 });
    start_pod("b");
    assert_eq!(device_of(&cluster, "b"), "gpu-2");
    if has_taints {
        let health = |pod| {
            format!(
                "kubectl get pod {pod} -o jsonpath='{{..allocatedResourcesStatus[*].resources[*].health}}'"
            )
        };
        cluster.wait_for(&health("a"), |health| health == "Unhealthy");
        cluster.wait_for(&health("b"), |health| health == "Healthy");
    }
    assert_has(cluster.metrics(), r#"cause="xid",xid="48"} 1"#);
    let events = cluster
        .wait_for("kubectl describe node node-1", |events| events.contains("gpu-0 is unschedulable: XID 48"));

    cluster.command("kubectl exec a -- kill 1").output().unwrap();
    let status = "kubectl get pod a -o jsonpath={.status.containerStatuses}";
    cluster.wait_for(status, |status| status.contains("gpu-0 has become unhealthy: XID 48"));

    // The Event's own command has the GPU reset.
    cluster.run("kubectl delete pod a");
    let remedy = events.rsplit("To have it reset, run: ").next().unwrap().lines().next().unwrap();
    cluster.run(remedy);
    wait_for("the offer", on_offer, |devices| devices.len() == 7);
    sim(&cluster, "repair", "");
    wait_for("the offer", on_offer, |devices| devices.len() == 8);
    cluster.run("kubectl annotate node node-1 gpu.nvidia.com/reset-");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn running_and_starting_pods_outlast_a_restart_of_each_component() {
    let cluster = Cluster::with(SIMULATED);
    cluster.start_pod("running", |_| {});
    let mut pods = vec![("running".to_owned(), cluster.uuids_in("running"))];
    for component in ["plugin", "kubelet", "containerd", "kube-apiserver"] {
        cluster.start_pod(component, |_| {});
        match component {
            "plugin" => drop(cluster.run("pkill -KILL -f '^[/a-z]*gpu-dra plugin'")),
            _ => cluster.restart(component),
        }
        pods.push((component.into(), cluster.uuids_in(component)));
        cluster.devices(8);
    }
    cluster.restart_container("running");
    for (at, (pod, uuids)) in pods.iter().enumerate() {
        assert_eq!((&cluster.uuids_in(pod), uuids.len()), (uuids, 1));
        assert!(pods[..at].iter().all(|(_, other)| other != uuids));
    }
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_successor_of_a_pod_deleted_by_force_starts_when_the_old_container_has_stopped() {
    let cluster = Cluster::with(SIMULATED);
    cluster.start_pod("old", |spec| {
        spec["containers"][0]["command"] =
            json!(["sh", "-c", "trap '' TERM; while :; do sleep 1; done", "stubborn"]);
        spec["terminationGracePeriodSeconds"] = 8.into();
    });
    let uuids = cluster.uuids_in("old");
    // The plugin reads these two names, which no API promises.
    let known = cluster.run("cat /var/lib/kubelet/dra_manager_state");
    ["ClaimInfoStateList", "ClaimUID", "ClaimName", "Namespace", "PodUIDs"]
        .iter()
        .for_each(|field| assert_has(&known, format!("\\\"{field}\\\"")));
    cluster.run(
        "kubectl delete --raw /api/v1/namespaces/default/events >/dev/null; kubectl delete pod old --wait=false; kubectl delete pod old --force",
    );
    cluster.wait_for("kubectl get resourceclaims -o name", str::is_empty);

    let same_gpu = format!("device.attributes['gpu.nvidia.com'].uuid == '{}'", uuids[0]);
    let request =
        json!({"deviceClassName": "gpu.nvidia.com", "selectors": [{"cel": {"expression": same_gpu}}]});
    cluster.apply(
        &json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "same"},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}}),
    );
    cluster.start_pod("new", |spec| {
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "same"}])
    });
    assert_eq!(cluster.uuids_in("new"), uuids);
    assert_eq!(cluster.run("pgrep -f 'done stubbor[n]' || true"), "");
    assert_eq!(
        cluster.run("kubectl get events -o name --field-selector reason=FailedPrepareDynamicResources"),
        ""
    );
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_go_drivers_release_hands_over_its_classes_and_a_running_pod() {
    let mut cluster = Cluster::with(SIMULATED);
    cluster.start_pod("a", |_| {});
    let (uuids, device) = (cluster.uuids_in("a"), device_of(&cluster, "a"));
    let uid = cluster.run("kubectl get resourceclaims -o jsonpath='{.items[0].metadata.uid}'");
    cluster.run("helm uninstall gpu-dra -n gpu-dra --no-hooks");
    cluster.wait_for(&format!("{PLUGIN} -o name"), str::is_empty);

    // From here the node's files are as if the Go driver had prepared the pod.
    let claim = testkit::GoClaim::gpu(&uid, &device, &uuids[0]);
    let left = tempfile::tempdir().unwrap();
    let boot_id = cluster.run("cat /var/lib/gpu-sim/proc/sys/kernel/random/boot_id");
    testkit::GoDriver::new(boot_id, &[&claim]).write(&left.path().join("state"), &left.path().join("cdi"));
    let left = left.path().display();
    cluster.run(&format!(
        "rm -r {STATE}/* /var/run/cdi/*; cp {left}/state/* {STATE}; cp {left}/cdi/* /var/run/cdi"
    ));
    cluster.run("helm install go-driver tests/fixtures/go-driver-chart -n gpu-dra --wait");

    let deployment = |claim: &str, node: &str| {
        let (name, labels) = (format!("mps-control-daemon-{claim}-1a2b3"), json!({"claim": claim}));
        let pod = json!({"nodeName": node, "hostPID": true, "containers": [{"name": "a", "image": "debian:stable-slim"}]});
        cluster.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "namespace": "kube-public"},
            "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}}));
        name
    };
    let [ended, elsewhere] = ["1", "2"].map(|digit| format!("00000000-0000-0000-0000-00000000000{digit}"));
    let [held, _, elsewhere] = [(&uid, "node-1"), (&ended, "node-1"), (&elsewhere, "node-2")]
        .map(|(claim, node)| deployment(claim, node));
    let deployments = "kubectl -n kube-public get deployments -o jsonpath={.items[*].metadata.name}";

    cluster.start_install(&format!("{SIMULATED} --take-ownership --force-conflicts"));
    cluster.wait_for_log("the Go driver is still running");
    cluster.run("helm uninstall go-driver -n gpu-dra");
    cluster.install(SIMULATED);
    let owners = r#"kubectl get deviceclass gpu.nvidia.com mig.nvidia.com -o jsonpath='{..annotations.meta\.helm\.sh/release-name}'"#;
    assert_eq!(cluster.run(owners), "gpu-dra gpu-dra");

    cluster.wait_for_log("took over 1 of the Go driver's claims");
    cluster.wait_for("ls /var/run/cdi", |names| !names.contains(".yaml"));
    cluster.restart_container("a");
    assert_eq!(cluster.uuids_in("a"), uuids);
    cluster.start_pod("b", |_| {});
    assert_ne!(cluster.uuids_in("b"), uuids);
    assert_has(cluster.wait_for(deployments, |names| names.split(' ').count() == 2), held);
    let theirs = format!("{} -n kube-public delete deployment {elsewhere}", cluster.kubectl_as_plugin());
    assert_has(complaint_of(&mut cluster.command(&theirs)), "only the MPS Deployments of that node");
    cluster.delete_workloads();
    cluster.wait_for(deployments, |names| names == elsewhere);
    cluster.run("kubectl -n kube-public delete deployments --all");
    cluster.assert_no_claim_is_left();
    cluster.uninstall();
}
