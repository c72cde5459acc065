//! `doctor` and `devices` in the plugin's pod, with its variables and its rights.

use e2e::{Cluster, DevicePlugin, SIMULATED, program};
use serde_json::{Value, json};
use testkit::{assert_has, wait_for};

const IN_POD: &str = "kubectl -n gpu-dra exec daemonset/gpu-dra-kubelet-plugin -c gpus -- gpu-dra";

/// The findings of this status, each as `check: detail`.
fn findings(cluster: &Cluster, doctor: &str, status: &str) -> Vec<String> {
    let output = cluster.command(&format!("{doctor} -o json")).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.success(), report["failures"] == 0);
    let wanted = report["findings"].as_array().unwrap().iter().filter(|finding| finding["status"] == status);
    wanted
        .map(|finding| ["check", "detail"].map(|field| finding[field].as_str().unwrap()).join(": "))
        .collect()
}

fn failures(cluster: &Cluster) -> String {
    findings(cluster, &format!("{IN_POD} doctor"), "failed").join("\n")
}

fn devices(cluster: &Cluster) -> Value {
    serde_json::from_str(&cluster.run(&format!("{IN_POD} devices -o json"))).unwrap()
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_healthy_node_passes_and_each_breakage_is_named() {
    let cluster = Cluster::with(SIMULATED);
    cluster.devices(8);
    cluster.start_pod("a", |_| {});
    let uuid = cluster.uuids_in("a").remove(0);
    let gpus = devices(&cluster)["gpus"].as_array().unwrap().clone();
    assert_eq!(gpus.iter().find(|gpu| gpu["uuid"] == uuid).unwrap()["holders"][0]["pods"], json!(["a"]));
    assert_has(cluster.run(&format!("{IN_POD} devices")), "└─ claim default/a-gpu-");

    assert_eq!(failures(&cluster), "");
    let unchecked = findings(&cluster, &format!("{IN_POD} doctor"), "unchecked");
    assert!(
        matches!(&unchecked[..], [only] if only.starts_with("classes: ") && only.contains("lacks the permission")),
        "{unchecked:?}"
    );
    // On the host, an administrator reads the classes too, and the defaults find the chart's directories.
    let roots = "--nvidia-driver-root /var/lib/gpu-sim --proc-root /var/lib/gpu-sim/proc --sys-root /var/lib/gpu-sim/sys";
    let on_host = format!("{} doctor {roots}", program("gpu-dra").display());
    let passed = findings(&cluster, &on_host, "ok").join("\n");
    for check in ["volume", "specs", "classes", "registration"] {
        assert_has(&passed, format!("{check}: "));
    }

    let hook = "/var/lib/gpu-dra/gpu-dra-setup-hook";
    cluster.run(&format!("chmod -x {hook}"));
    let broken = failures(&cluster);
    cluster.run(&format!("chmod +x {hook}"));
    assert_has(&broken, format!("hook: {hook} is not executable"));

    let bundle = cluster.run(&format!("{IN_POD} doctor --bundle -"));
    assert!(
        bundle.contains(&uuid) && bundle.contains("containerd://") && !bundle.contains("a-gpu-"),
        "{bundle}"
    );

    let sim = program("gpu-sim").display().to_string();
    cluster.run(&format!("{sim} lose /var/lib/gpu-sim --gpu 7"));
    let lost = wait_for(
        "the fault",
        || failures(&cluster),
        |failures| failures.contains("health: gpu-7 is unschedulable"),
    );
    cluster.run(&format!("{sim} repair /var/lib/gpu-sim"));
    assert_has(lost, "nvml: GPU 7 is left out");
    wait_for("the recovery", || failures(&cluster), String::is_empty);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_device_plugin_counts_while_it_lives_and_its_pod_while_that_runs() {
    let cluster = Cluster::with(SIMULATED);
    cluster.devices(8);
    let uuid = devices(&cluster)["gpus"][2]["uuid"].as_str().unwrap().to_owned();
    cluster.run("kubectl label node node-1 nvidia.com/gpu.deploy.device-plugin-");
    let plugin = DevicePlugin::start(&cluster, &[&format!("{uuid}::0"), &format!("{uuid}::1")]);
    assert_eq!(failures(&cluster), "device-plugin: gpu-2: the device plugin at nvidia-gpu.sock hands it out");
    assert!(cluster.devices(7).iter().all(|device| device["name"] != "gpu-2"));
    cluster.wait_for("kubectl describe node node-1", |node| node.contains("gpu-2 is not published"));

    // The scheduler would wait for the kubelet's next report of its resources.
    let container = json!({"name": "main", "image": "debian:stable-slim", "resources": {"limits": {"nvidia.com/gpu": 1}}});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "old"},
        "spec": {"nodeName": "node-1", "containers": [container]}}));
    cluster.exec("old", "true");
    drop(plugin);
    let uid = cluster.run("kubectl get pod old -o jsonpath={.metadata.uid}");
    assert_eq!(
        failures(&cluster),
        format!("device-plugin: gpu-2: the pod with UID {uid} has it from a device plugin")
    );
    assert_eq!(cluster.published().len(), 7);

    // The kubelet has not forgotten it. The label stays, so that later tests need not wait for that.
    cluster.delete_workloads();
    assert_eq!(
        failures(&cluster),
        "device-plugin: gpu-2: a device plugin had it, and may only be restarting"
    );
    cluster.wait_for("kubectl describe node node-1", |node| node.contains("may only be restarting"));
    assert_eq!(cluster.published().len(), 7);
    cluster.run("kubectl label node node-1 nvidia.com/gpu.deploy.device-plugin=false");
    wait_for("its end", || failures(&cluster), String::is_empty);
    cluster.devices(8);
}
