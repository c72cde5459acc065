//! Nodes that are set up in other ways.

use e2e::{Cluster, SIMULATED, program, test_root};
use testkit::assert_has;

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_operators_root_may_be_mounted_late_and_replaced() {
    let root = "/driver-root-parent/driver";
    let env = format!(
        r#"[{{"name": "PROC_ROOT", "value": "{root}/proc"}}, {{"name": "SYS_ROOT", "value": "{root}/sys"}}]"#
    );
    let cluster = Cluster::with(&format!(
        "--set nvidiaDriverRoot=/run/nvidia/driver --set-json 'kubeletPlugin.containers.gpus.env={env}'"
    ));
    cluster.devices(0);

    for (gpus, version) in [(1, "570.86.15"), (2, "580.95.05")] {
        let (sim, files) = (program("gpu-sim"), format!("/var/lib/gpu-sim/{version}"));
        cluster.run(&format!("{} create {files} --gpus {gpus} --driver-version {version}", sim.display()));
        cluster.run(&format!("mkdir -p /run/nvidia/driver; mount --bind {files} /run/nvidia/driver"));
        cluster.devices(gpus);
        cluster.start_pod("a", |_| {});
        assert_eq!(
            cluster.exec("a", "nvidia-smi --query-gpu=driver_version --format=csv,noheader,nounits"),
            version
        );
        assert_has(cluster.run("cat /var/run/cdi/*base*"), r#""hostPath":"/run/nvidia/driver/dev/nvidia0""#);

        cluster.delete_workloads();
        cluster.run("umount --lazy /run/nvidia/driver");
        cluster.devices(0);
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn debians_real_nvml_loads_inside_the_image() {
    let cluster = Cluster::with(&format!("--set nvidiaDriverRoot={}", test_root("driver-550").display()));
    assert_has(cluster.wait_for_log("libnvidia-ml.so.1: driver not loaded"), "/var/lib/gpu-dra/volumes/550.");
    cluster.devices(0);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_volume_and_the_hook_execute_on_a_noexec_filesystem() {
    let mut cluster = Cluster::empty();
    cluster.run("mkdir -p /run/hardened; mount -t tmpfs -o noexec tmpfs /run/hardened");
    let flags = format!("{SIMULATED} --set kubeletPlugin.volumeDirectoryPath=/run/hardened/gpu-dra");
    cluster.install(&flags);
    cluster.start_pod("a", |_| {});
    assert_eq!(cluster.uuids_in("a").len(), 1);

    let mounts = "grep /run/hardened /proc/mounts";
    let before = cluster.run(mounts);
    assert_has(before.lines().next().unwrap(), "noexec");
    cluster.install(&format!("{flags} --set logVerbosity=5"));
    cluster.wait_for_log("scanned the node");
    assert_eq!(cluster.run(mounts), before, "each start adds mounts");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn with_the_wrong_kubelet_root_the_pod_is_not_ready_and_names_the_cause() {
    let mut cluster = Cluster::empty();
    cluster
        .start_install(&format!("{SIMULATED} --set kubeletPlugin.kubeletRootDirectoryPath=/run/k0s/kubelet"));
    cluster.wait_for_log("the kubelet has not registered /run/k0s/kubelet/plugins_registry/");
    assert_eq!(cluster.get("-n gpu-dra daemonset gpu-dra-kubelet-plugin")["status"]["numberReady"], 0);
    assert_eq!(cluster.run("kubectl get resourceslices -o name"), "");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_metrics_port_serves_the_certificate_of_a_secret() {
    let mut cluster = Cluster::empty();
    let directory = tempfile::tempdir().unwrap();
    let files = directory.path().display();
    cluster.run(&format!(
        "cd {files}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt \
             -subj /CN=m -addext subjectAltName=DNS:gpu-dra-metrics
         kubectl create namespace gpu-dra || true; kubectl -n gpu-dra create secret tls own --cert tls.crt --key tls.key"
    ));
    cluster.install("--set kubeletPlugin.metrics.tlsSecret=own,kubeletPlugin.metrics.tlsPort=8443");
    let scrape = cluster.scrape(&format!(
        "--certificate-authority {files}/tls.crt --tls-server-name gpu-dra-metrics --token a"
    ));
    // The refusal shows that the handshake has worked.
    assert_has(testkit::complaint_of(&mut cluster.command(&scrape)), "must be logged in");
    cluster.uninstall();
    cluster.run("kubectl -n gpu-dra delete secret own");
}
