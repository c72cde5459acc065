use e2e::Cluster;
use serde_json::json;
use testkit::assert_has;

use crate::sharing::{DAEMON_PID, ask_daemon, settings};

const LIMITS: &str = "get_default_active_thread_percentage\nget_default_device_pinned_mem_limit 0";

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_daemon_says_why_it_fails_then_serves_a_gpu_through_its_own_death_and_the_plugins() {
    let cluster = super::cluster();
    let before = settings(&cluster, 4);

    cluster.simulate("refuse-mps", "'the card is on fire'");
    cluster.run("kubectl apply -f deploy/sharing/mps.yaml");
    cluster.wait_for("kubectl get events --field-selector reason=FailedPrepareDynamicResources", |events| {
        events.lines().any(|event| {
            event.contains("the MPS daemon does not start") && event.contains("the card is on fire")
        })
    });
    cluster.simulate("repair", "");

    let uuids = cluster.uuids_in("mps-a");
    assert_eq!(
        (cluster.uuids_in("mps-b"), cluster.reported("mps")),
        (uuids.clone(), vec![json!({"uuid": uuids[0]})])
    );
    assert_eq!(ask_daemon(&cluster, "mps-a", LIMITS), "50.0\n10G");
    assert_eq!(
        cluster
            .exec("mps-a", "touch /dev/shm/seen; nvidia-smi --query-gpu=uuid --format=csv,noheader,nounits"),
        uuids[0]
    );
    cluster.exec("mps-b", "rm /dev/shm/seen");
    let during = settings(&cluster, 4);
    assert_eq!(during.iter().filter(|gpu| gpu.contains("Exclusive_Process")).count(), 1, "{during:?}");
    the_daemon_may_open_a_gpu(&cluster);
    each_pod_has_its_own_memory_figure(
        &cluster,
        during.iter().zip(&before).position(|(a, b)| a != b).unwrap(),
    );

    let first = cluster.exec("mps-a", DAEMON_PID);
    cluster.run(&format!("kill -KILL {first}"));
    let second = testkit::wait_for(
        "a new daemon",
        || cluster.exec("mps-a", DAEMON_PID),
        |pid| !pid.is_empty() && *pid != first,
    );
    testkit::wait_for("its limits", || ask_daemon(&cluster, "mps-b", LIMITS), |limits| limits == "50.0\n10G");

    cluster.run(
        "kubectl -n gpu-dra delete pods -l gpu-dra-component=kubelet-plugin
         kubectl -n gpu-dra rollout status daemonset/gpu-dra-kubelet-plugin --timeout=3m",
    );
    cluster.wait_for_log("this instance now publishes");
    assert_eq!((cluster.exec("mps-a", DAEMON_PID), settings(&cluster, 4)), (second, during));
    assert_eq!(ask_daemon(&cluster, "mps-a", LIMITS), "50.0\n10G");

    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
    assert_eq!(settings(&cluster, 4), before);
}

/// The stand-in opens no device, so a shell does it from the daemon's cgroups. A denial would say "not permitted".
fn the_daemon_may_open_a_gpu(cluster: &Cluster) {
    let pid = cluster.exec("mps-a", DAEMON_PID);
    let open = format!(
        r#"for procs in $(find /sys/fs/cgroup -name cgroup.procs | xargs grep -lx {pid}); do echo $$ >$procs; done
           cat /var/lib/gpu-sim/dev/nvidia0 2>&1 || true"#
    );
    assert_has(cluster.run(&open), "No such device");
}

fn each_pod_has_its_own_memory_figure(cluster: &Cluster, gpu: usize) {
    // The plugin knows the name of one of the claim's pods at least, and the other's UID.
    for (pod, mib) in [("mps-a", 1), ("mps-b", 2)] {
        let id = format!("kubectl get pod {pod} -o jsonpath='{{.status.containerStatuses[0].containerID}}'");
        let id = cluster.wait_for(&id, |id| !id.is_empty());
        let pid = cluster.run(&format!(
            "cat /run/containerd/*task/k8s.io/{}/init.pid",
            id.trim_start_matches("containerd://")
        ));
        cluster.simulate("busy", &format!("--gpu {gpu} --pid {pid} --memory {mib}"));
    }
    let figures = || {
        let scrape = cluster.metrics();
        let series = scrape.lines().filter(|line| line.starts_with("nvidia_dra_claim_memory_used_bytes"));
        let mut figures: Vec<_> = series.map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect();
        figures.sort();
        figures
    };
    testkit::wait_for("each pod's memory", figures, |figures| figures == &["1048576.0", "2097152.0"]);
    cluster.simulate("repair", "");
}
