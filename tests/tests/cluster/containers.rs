//! Pods that are hard on the hook, and a runtime that ignores CDI. These run on runc and on crun.

use e2e::{Cluster, SIMULATED};
use serde_json::{Value, json};
use testkit::assert_has;

fn mount(spec: &mut Value, volume: Value, place: &str) {
    spec["volumes"] = json!([volume]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "own", "mountPath": place}]);
    spec["containers"][0]["env"] = json!([{"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"}]);
}

fn host_directory(cluster: &Cluster, file: &str) -> Value {
    cluster.run(&format!("rm -rf /run/own; mkdir -p /run/own/lib64; echo own >/run/own/lib64/{file}"));
    json!({"name": "own", "hostPath": {"path": "/run/own"}})
}

/// Waits until a pod's status or Events have this text.
fn wait_for_reason(cluster: &Cluster, pod: &str, reason: &str) {
    let shown = format!(
        "kubectl get pod {pod} -o json; kubectl get events --field-selector involvedObject.name={pod}"
    );
    cluster.wait_for(&shown, |shown| shown.contains(reason));
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_pods_own_mount_at_or_below_the_volumes_place_is_visible_beside_the_driver() {
    let cluster = Cluster::with(SIMULATED);
    let volume = host_directory(&cluster, "libnccl.so.2");
    for (pod, place) in [("at", "/usr/local/nvidia"), ("below", "/usr/local/nvidia/own")] {
        cluster.start_pod(pod, |spec| {
            mount(spec, volume.clone(), place);
            spec["containers"][0]["securityContext"] =
                json!({"readOnlyRootFilesystem": true, "runAsUser": 1000});
        });
        assert_eq!(cluster.uuids_in(pod).len(), 1);
        assert_eq!(cluster.exec(pod, &format!("cat {place}/lib64/*")), "own");
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_pod_in_which_cuda_could_not_load_does_not_start_and_shows_why() {
    let cluster = Cluster::with(SIMULATED);
    let volume = host_directory(&cluster, "libcuda.so.1");
    cluster.start_pod("stale", |spec| mount(spec, volume, "/usr/local/nvidia"));
    wait_for_reason(&cluster, "stale", "libcuda.so.1 is not the library of this node's driver");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn under_mps_a_pods_own_dev_shm_fails_the_start_and_its_tmp_does_not() {
    let cluster = Cluster::with(&format!("{SIMULATED} --set mps.enabled=true"));
    cluster.run("kubectl apply -f deploy/sharing/mps.yaml");
    let claim = cluster.get("pod mps-a")["spec"]["resourceClaims"][0]["resourceClaimName"].clone();
    for (pod, place) in [("shm", "/dev/shm"), ("tmp", "/tmp")] {
        cluster.start_pod(pod, |spec| {
            spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": claim}]);
            mount(spec, json!({"name": "own", "emptyDir": {"medium": "Memory"}}), place);
        });
    }
    assert_eq!(crate::sharing::ask_daemon(&cluster, "tmp", "get_default_active_thread_percentage"), "50.0");
    wait_for_reason(&cluster, "shm", "it needs /dev/shm for its daemon, but the pod mounts a volume there");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn with_cdi_off_in_containerd_a_pod_waits_with_the_fix_and_starts_once_it_is_on() {
    struct CdiOff<'a>(&'a Cluster);
    impl Drop for CdiOff<'_> {
        fn drop(&mut self) {
            self.0.restart("containerd");
        }
    }
    let cluster = Cluster::with(SIMULATED);
    let set = |value: bool| {
        cluster.run(&format!("sed -i 's/^enable_cdi = .*/enable_cdi = {value}/' $STATE/containerd.toml"))
    };
    set(false);
    cluster.restart("containerd");
    cluster.wait_for("ctr plugins ls | grep -w cri", |plugin| plugin.ends_with("ok"));
    // The file says "on" again, and what counts is the process.
    let (_, off) = (set(true), CdiOff(&cluster));

    let doctor = "kubectl -n gpu-dra exec daemonset/gpu-dra-kubelet-plugin -c gpus -- gpu-dra doctor || true";
    cluster.wait_for(doctor, |findings| findings.contains("CDI is off in containerd"));
    cluster.start_pod("waits", |_| {});
    wait_for_reason(&cluster, "waits", "set `enable_cdi = true`");
    assert_has(cluster.run("kubectl get pod waits -o jsonpath={.status.phase}"), "Pending");
    drop(off);
    assert_eq!(cluster.uuids_in("waits").len(), 1);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_read_only_container_of_any_user_reads_its_devices_metadata_also_after_a_restart() {
    let cluster = Cluster::with(&format!("{SIMULATED} --set featureGates.DeviceMetadata=true"));
    cluster.start_pod("reader", |spec| {
        spec["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true, "runAsUser": 107});
    });
    let file = "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpu/gpu/gpu.nvidia.com-metadata.json";
    let read = || serde_json::from_str::<Value>(&cluster.exec("reader", &format!("cat {file}"))).unwrap();
    let content = read();
    let attributes = &content["requests"][0]["devices"][0]["attributes"];
    assert_eq!(cluster.uuids_in("reader"), [attributes["uuid"]["string"].as_str().unwrap()]);
    assert!(cluster.published().iter().any(|device| device["attributes"] == *attributes), "{content}");
    cluster.restart_container("reader");
    assert_eq!(read(), content);
    cluster.delete_workloads();
    cluster.wait_for("find /var/lib/kubelet/plugins -type f -path '*metadata*'", str::is_empty);
}
