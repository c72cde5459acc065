//! ComputeDomains beside the device plugin, the IMEX pools, enforcement and repair.

use e2e::DevicePlugin;
use testkit::assert_has;

use super::*;

/// Prints the channels of 1 and 1536 to 1537 that the container's cgroup may open. No driver is behind them.
const OPENABLE: &str = r#"for minor in 1 1536 1537; do
  [ -c /tmp/$minor ] || mknod /tmp/$minor c 511 $minor
  case $( (true </tmp/$minor) 2>&1) in *"No such device"*) echo $minor ;; esac
done"#;

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn without_the_gpu_plugin_a_pod_gets_its_gpu_from_the_device_plugin() {
    let mut cluster = cluster_with(
        "--set resources.gpus.enabled=false,resources.computeDomains.allChannelsNamespaces={default}",
    );
    let _device_plugin = DevicePlugin::start(&cluster, &["GPU-1"]);
    let mut job = pod("job", "job", "node-1");
    job["spec"]["containers"][0]["resources"]["limits"] = json!({"nvidia.com/gpu": 1});
    [domain("job", "All"), job].iter().for_each(|object| cluster.apply(object));
    assert_eq!(channels_of(&cluster, "job").lines().count(), 2048);
    assert_eq!(
        cluster.run("kubectl get deviceclasses -o jsonpath={..metadata.name}"),
        "compute-domain-default-channel.nvidia.com"
    );
    assert_eq!(
        cluster.run("kubectl get resourceslices --field-selector spec.driver=gpu.nvidia.com -o name"),
        ""
    );
    end_everything(&cluster);
    cluster.run("helm uninstall gpu-dra -n gpu-dra");
    cluster.wait_for("find /var/lib/kubelet/plugins /var/lib/gpu-dra /run/gpu-dra -type f", str::is_empty);
    cluster.forget_release();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn pools_use_the_same_daemons_which_pause_for_a_reset_and_enforcement_knows_each_channel() {
    let pools = "--set imex.enabled=true,imex.mode=driverManaged";
    let mut cluster = empty();
    install(&mut cluster, pools);
    wait_for_links(&cluster);
    cluster.run("kubectl apply -f deploy/imex/multi-node-job.yaml; kubectl wait --for jsonpath={.status.ready}=2 job/training --timeout=3m");

    install(&mut cluster, &format!("{pools} {ON}"));
    let privileged = |name: &str, domain: &str| {
        let mut pod = pod(name, domain, "node-1");
        pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
        pod
    };
    [domain("a", "Single"), privileged("early", "a")].iter().for_each(|object| cluster.apply(object));
    assert_eq!(cluster.exec("early", OPENABLE), "1\n1536\n1537");
    install(&mut cluster, &format!("{pools} {ON} --set enforcement.mode=enforce"));
    wait_for("the denial", || cluster.exec("early", OPENABLE), |channels| channels == "1536");
    [domain("b", "Single"), privileged("late", "b")].iter().for_each(|object| cluster.apply(object));
    assert_eq!(cluster.exec("late", OPENABLE), "1537");
    assert_eq!(starts(&cluster), ["1", "1"]);

    cluster.run("kubectl delete job training; kubectl annotate node node-1 gpu.nvidia.com/reset=gpu-0");
    wait_for_event(&cluster, "node-1", "stops once no claim has an IMEX channel");
    assert_eq!(starts(&cluster)[0], "1");
    end_everything(&cluster);
    wait_for("the daemon's return", || starts(&cluster), |starts| starts[0] == "2");
    assert_has(cluster.run("kubectl describe node node-1"), "the reset of gpu-0 has succeeded");
    wait_for_links(&cluster);
    cluster.run("kubectl annotate node node-1 gpu.nvidia.com/reset-; helm uninstall gpu-dra -n gpu-dra");
}
