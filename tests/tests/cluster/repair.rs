//! Evictions, resets and the limits of a claim, with the real scheduler, Eviction API and admission policy.

use std::time::Instant;

use e2e::{Cluster, SIMULATED, program};
use serde_json::{Value, json};
use testkit::{assert_has, complaint_of, wait_for};

const PODS: &str = "kubectl get pods -l app=job --no-headers -o custom-columns=:metadata.name,:status.phase,:status.containerStatuses[0].restartCount";

fn evicting() -> Cluster {
    Cluster::with(&format!(
        "{SIMULATED} --set repair.mode=evict,repair.maxFaultyNodes=2,powerSettings.enabled=true"
    ))
}

fn resets(cluster: &Cluster) -> String {
    cluster.run("grep -c '^resets' /var/lib/gpu-sim/gpu-sim/state || true")
}

fn wait_for_event(cluster: &Cluster, text: &str) {
    cluster.wait_for("kubectl get events -A", |events| events.contains(text));
}

/// Runs `gpu-sim daemon` on the node until it is dropped.
struct Persistenced<'a>(&'a Cluster, String);

impl Drop for Persistenced<'_> {
    fn drop(&mut self) {
        self.0.command(&format!("kill {}", self.1)).output().unwrap();
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn an_xid_ends_with_its_pod_running_again_and_the_other_seven_untouched() {
    let cluster = evicting();
    cluster.devices(8);
    let daemon = format!(
        "{} daemon /var/lib/gpu-sim persistenced >/dev/null 2>&1 & echo $!",
        program("gpu-sim").display()
    );
    let _persistenced = Persistenced(&cluster, cluster.run(&daemon));
    cluster.start_pod("template", |_| {});
    cluster.run("kubectl delete pod template");
    let (labels, container) = (
        json!({"app": "job"}),
        json!({"name": "main", "image": "debian:stable-slim", "resources": {"claims": [{"name": "gpu"}]}}),
    );
    let spec = json!({"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}], "containers": [container]});
    let object = |version, kind, spec: Value| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "job"}, "spec": spec});
    let selector = json!({"matchLabels": labels});
    cluster.apply(&object("apps/v1", "Deployment", json!({"replicas": 8, "selector": selector, "template": {"metadata": {"labels": labels}, "spec": spec}})));
    let all_run = |pods: &str| pods.lines().count() == 8 && pods.matches("Running").count() == 8;
    let before = cluster.wait_for(PODS, all_run);
    let uuid = cluster.run("awk '$1 == \"gpu\" && $3 == 3 {print $2}' /var/lib/gpu-sim/gpu-sim/state");
    let name = |line: &str| line.split(' ').next().unwrap().to_owned();
    let hurt = before.lines().map(name).find(|pod| cluster.uuids_in(pod) == [uuid.as_str()]).unwrap();

    let is_untouched = |pods: &str| {
        before.lines().filter(|line| name(line) != hurt).all(|line| pods.lines().any(|now| now == line))
    };
    let fault_at = Instant::now();
    cluster.simulate("xid", "--gpu 3 119");
    wait_for_event(&cluster, "gpu-3 has recovered from this: XID 119");
    let schedulable = || cluster.published().iter().filter(|device| device["taints"].is_null()).count();
    wait_for("the GPU's return", schedulable, |count| *count == 8);
    let schedulable_after = fault_at.elapsed();
    let after = cluster.wait_for(PODS, |pods| all_run(pods) && !pods.contains(&hurt));
    eprintln!("schedulable after {schedulable_after:.1?}, running after {:.1?}", fault_at.elapsed());
    assert!(is_untouched(&after), "{before}\n{after}");
    let successor = after.lines().map(name).find(|pod| !before.contains(pod)).unwrap();
    assert_eq!((cluster.uuids_in(&successor), resets(&cluster)), (vec![uuid], "1".into()));
    assert_eq!(cluster.run("grep -c ^persistence /var/lib/gpu-sim/gpu-sim/state"), "8");
    let told = cluster.run(&format!("kubectl get events --field-selector involvedObject.name={hurt}"));
    ["GpuUnhealthy", "XID 119 (GSP timeout)", "GpuEvicted"].iter().for_each(|text| assert_has(&told, text));

    // A disruption budget holds.
    cluster.apply(&object(
        "policy/v1",
        "PodDisruptionBudget",
        json!({"maxUnavailable": 0, "selector": selector}),
    ));
    cluster.wait_for("kubectl get pdb job -o jsonpath={.status.expectedPods}", |count| count == "8");
    cluster.simulate("xid", "--gpu 4 119");
    wait_for_event(&cluster, "Cannot evict pod as it would violate the pod's disruption budget");
    assert_eq!((cluster.run(PODS), resets(&cluster)), (after, "1".into()));
    cluster.run("kubectl delete pdb job");
    wait_for_event(&cluster, "gpu-4 has recovered");
    cluster.run("kubectl delete deployment job");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_node_can_have_no_other_nodes_pod_evicted_and_many_nodes_at_once_get_no_eviction() {
    let mut cluster = evicting();
    cluster.forget_release();
    cluster.start_pod("victim", |_| {});
    cluster.uuids_in("victim");
    let pod = json!({"namespace": "default", "name": "victim", "uid": cluster.get("pod victim")["metadata"]["uid"]});
    let node = |name: &str| {
        let request = json!({"since": 1000, "pods": [pod]}).to_string();
        cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "annotations": {"gpu.nvidia.com/evict": request}}, "spec": {"unschedulable": true}}));
    };
    node("other-1");
    wait_for_event(&cluster, "cannot evict pod default/victim: it does not run on this node");

    let plugin = cluster.kubectl_as_plugin();
    assert_eq!(cluster.run("kubectl auth can-i create pods --subresource eviction --as system:serviceaccount:gpu-dra:gpu-dra-kubelet-plugin || true"), "no");
    for (change, why) in [
        ("annotate node other-1 --overwrite gpu.nvidia.com/evict=x", "may change only that Node"),
        ("annotate node node-1 gpu.nvidia.com/reset=gpu-0", "may only set its own labels"),
        ("label node node-1 nvidia.com/gpu.deploy.dcgm=true", "may only set its own labels"),
        ("taint node node-1 a=b:NoExecute", "may only set its own labels"),
    ] {
        assert_has(complaint_of(&mut cluster.command(&format!("{plugin} {change}"))), why);
    }
    cluster.run(&format!(
        "kubectl label node node-1 nvidia.com/gpu.deploy.dcgm=true
         {plugin} label node node-1 --overwrite nvidia.com/gpu.deploy.dcgm=paused-for-gpu-reset
         kubectl label node node-1 nvidia.com/gpu.deploy.dcgm-"
    ));

    // Two other nodes fail at the same time as this one, whose GPU also needs a reboot.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    node("other-2");
    cluster.run(&format!(r#"kubectl annotate --overwrite node other-1 other-2 'gpu.nvidia.com/evict={{"since": {now}, "pods": []}}'"#));
    cluster.simulate("xid", "--gpu 0 --recovery-action 2 119");
    cluster.wait_for("kubectl describe node node-1", |node| {
        node.contains("GPUs have failed on more than 2 nodes at once")
    });
    cluster.run(
        "kubectl wait --for=condition=GpuRebootRequired node/node-1; test -s /run/gpu-dra/reboot-required",
    );
    assert!(cluster.get("pod victim")["metadata"]["deletionTimestamp"].is_null());
    cluster.simulate("repair", "");
    cluster.run("kubectl wait --timeout=2m --for=condition=GpuRebootRequired=False node/node-1; kubectl delete node other-1 other-2");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_power_example_has_its_settings_for_as_long_as_its_pod_runs() {
    let (cluster, power) = (evicting(), "grep ^power /var/lib/gpu-sim/gpu-sim/state || true");
    cluster.run("kubectl apply -f deploy/sharing/power.yaml");
    cluster.uuids_in("capped");
    assert_has(cluster.run(power), "power 300 900..1200");
    cluster.delete_workloads();
    cluster.wait_for(power, str::is_empty);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_shares_hard_limit_is_on_its_containers_own_cgroup_or_the_container_does_not_start() {
    let mut cluster = Cluster::with(&format!(
        "{SIMULATED} --set simulation.gpus=1,consumableShares=memory,hardMemoryLimits=true"
    ));
    cluster.forget_release();
    cluster.simulate("install", "615.10.01");
    cluster.simulate("reboot", "");
    cluster.wait_for("kubectl get resourceslices -o yaml", |slices| slices.contains("615.10.1"));
    let start = |name: &str, script: &str| {
        let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "capacity": {"requests": {"memory": "2Gi"}}}});
        cluster.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}));
        cluster.start_pod(name, |spec| {
            spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
            spec["volumes"] = json!([{"name": "sim", "hostPath": {"path": "/var/lib/gpu-sim/gpu-sim"}}]);
            spec["containers"][0]["volumeMounts"] =
                json!([{"name": "sim", "mountPath": "/sim", "readOnly": true}]);
            spec["containers"][0]["command"] = json!(["sh", "-c", script]);
            spec["terminationGracePeriodSeconds"] = 0.into();
        });
    };
    // The hook waits for a plugin that does not listen yet.
    let socket = "/var/lib/kubelet/plugins/gpu.nvidia.com/memory-limits";
    cluster.run(&format!("mv {socket} {socket}.away"));
    start("limited", "grep ^memory-limit /sim/state; echo $GPU_DRA_SHARE_MEMORY_MIB_GPU_0; exec sleep 1000");
    cluster.wait_for("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '", |all| {
        all.contains(&format!("limit-memory {socket}"))
    });
    cluster.run(&format!("sleep 1; mv {socket}.away {socket}"));
    let log = cluster.wait_for("kubectl logs limited", |log| log.ends_with("\n2048"));
    assert_eq!(
        cluster.run("kubectl get pod limited -o jsonpath={.status.containerStatuses[0].restartCount}"),
        "0"
    );
    let id = cluster.run("kubectl get pod limited -o jsonpath={.status.containerStatuses[0].containerID}");
    assert!(
        log.starts_with("memory-limit 2147483648 /") && log.contains(id.trim_start_matches("containerd://")),
        "{log}"
    );

    cluster.simulate("fail", "--call nvmlDeviceSetMemoryLimits --with not-supported");
    start("refused", "true");
    let status = "kubectl get pod refused -o jsonpath={.status.containerStatuses}";
    cluster
        .wait_for(status, |status| status.contains("cannot limit the container's GPU memory to its share"));
}
