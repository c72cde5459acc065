//! Upgrades and rollbacks under real pods.

use e2e::{Cluster, SIMULATED, program};
use testkit::{assert_has, complaint_of};

use crate::sharing::DAEMON_PID;

const PLUGIN: &str = "kubectl -n gpu-dra get pods -l gpu-dra-component=kubelet-plugin -o name";
const MPS_POD: &str = "kubectl -n gpu-dra get pods -l gpu-dra-component=mps -o name";
const UPGRADE: &str = "helm -n gpu-dra upgrade gpu-dra charts/gpu-dra";

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn no_pod_start_fails_while_the_chart_rolls_forward_from_the_last_release_and_back() {
    let mut cluster = Cluster::empty();
    cluster.install_earlier_release(SIMULATED);
    cluster.start_pod("kept", |_| {});
    let uuids = cluster.uuids_in("kept");
    cluster.run("kubectl delete --raw /api/v1/namespaces/default/events >/dev/null");

    let mut started = 0;
    // With its values, which lack every later one.
    let forward = format!("{UPGRADE} --reuse-values --set image.repository=gpu-dra");
    for (roll, has_new_hook) in [(forward.as_str(), true), ("helm -n gpu-dra rollback gpu-dra", false)] {
        let old = cluster.run(PLUGIN);
        cluster.run(roll);
        let mut overlapped = false;
        loop {
            let plugins = cluster.run(PLUGIN);
            overlapped |= plugins.lines().count() == 2;
            started += 1;
            cluster.start_pod(&format!("p{started}"), |_| {});
            assert_ne!(cluster.uuids_in(&format!("p{started}")), uuids);
            cluster.run(&format!("kubectl delete pod p{started} --wait=false"));
            if !plugins.contains(&old) {
                break;
            }
        }
        assert!(overlapped);
        cluster
            .wait_for("cat /var/run/cdi/*base*", |spec| spec.contains("gpu-dra-setup-hook") == has_new_hook);
        cluster.restart_container("kept");
        assert_eq!(cluster.uuids_in("kept"), uuids);
        assert_eq!(cluster.exec("kept", "cat /proc/mounts").contains(" /.gpu-dra/driver "), has_new_hook);
    }
    let events = cluster.run("kubectl get events -o jsonpath={.items[*].reason}");
    assert!(
        !events.split(' ').any(|reason| ["Failed", "FailedPrepareDynamicResources"].contains(&reason)),
        "{events}"
    );
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_typo_in_the_drivers_root_halts_the_rollout_also_with_the_go_charts_strategy() {
    let mut cluster = Cluster::empty();
    cluster.run(&format!("{} create /var/lib/gpu-sim/driver --gpus 2", program("gpu-sim").display()));
    // As on a real node, the kernel's files stay where they are.
    let variable =
        |name, path| format!(r#"{{"name": "{name}", "value": "/host-root/var/lib/gpu-sim/driver/{path}"}}"#);
    let env = [variable("PROC_ROOT", "proc"), variable("SYS_ROOT", "sys"), variable("KMSG_PATH", "dev/kmsg")]
        .join(",");
    let flags = format!(
        "--set-json 'kubeletPlugin.containers.gpus.env=[{env}]' \
         --set kubeletPlugin.updateStrategy.rollingUpdate.maxUnavailable=100% --set nvidiaDriverRoot=/var/lib/gpu-sim"
    );
    cluster.install(&format!("{flags}/driver"));
    cluster.devices(2);
    let old = cluster.run(PLUGIN);

    cluster.start_install(&format!("{flags}/drivr"));
    let halt = "no usable driver at the host's /var/lib/gpu-sim/drivr (Helm value nvidiaDriverRoot)";
    cluster.wait_for("kubectl describe node node-1", |node| node.contains(halt));
    cluster.start_pod("a", |_| {});
    assert_eq!((cluster.uuids_in("a").len(), cluster.published().len()), (1, 2));
    assert_has(cluster.run(PLUGIN), &old);
    let ready = "kubectl -n gpu-dra get pods --sort-by .metadata.creationTimestamp -o jsonpath={..containerStatuses[0].ready}";
    assert_eq!(cluster.run(ready), "true false");

    cluster.install(&format!("{flags}/drivr --set kubeletPlugin.forceRollout=true"));
    assert_ne!(cluster.run(PLUGIN), old);
    cluster.delete_workloads();
    cluster.uninstall();
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn an_upgrade_waits_for_no_mps_client_and_the_mps_pod_is_replaced_after_the_last() {
    let (mut cluster, flags) =
        (Cluster::empty(), format!("{SIMULATED} --set simulation.gpus=1,mps.enabled=true"));
    cluster.install_earlier_release(&flags);
    cluster.run("kubectl apply -f deploy/sharing/mps.yaml");
    let (daemon, old) = (cluster.exec("mps-a", DAEMON_PID), cluster.run(MPS_POD));

    cluster.run(&format!("{UPGRADE} {flags} --wait --timeout 2m"));
    cluster.run(&format!("{UPGRADE} {flags},logVerbosity=5 --atomic --timeout 2m"));
    cluster.restart_container("mps-b");
    assert_eq!((cluster.exec("mps-b", DAEMON_PID), cluster.run(MPS_POD)), (daemon, old.clone()));

    let plugin = format!("{} -n gpu-dra", cluster.kubectl_as_plugin());
    for change in [
        format!("delete {}", cluster.run(PLUGIN).lines().next().unwrap()),
        format!("label {old} a=b"),
        format!("annotate {old} a=b"),
        format!(
            "patch {old} -p '{{\"spec\": {{\"containers\": [{{\"name\": \"mps\", \"image\": \"other\"}}]}}}}'"
        ),
    ] {
        // kubectl would read the pod first, which the plugin may not.
        let line = format!("kubectl -n gpu-dra create role reader --verb get --resource pods || true
            kubectl -n gpu-dra create rolebinding reader --role reader --serviceaccount gpu-dra:gpu-dra-kubelet-plugin || true
            {plugin} {change}");
        let refusal = || complaint_of(&mut cluster.command(&line));
        testkit::wait_for(&change, refusal, |refusal| {
            refusal.contains("may only delete the MPS pod or IMEX pod of that node")
        });
    }
    cluster.run("kubectl -n gpu-dra delete role,rolebinding reader");

    cluster.delete_workloads();
    let new = cluster.wait_for(MPS_POD, |pod| pod.lines().count() == 1 && pod != old);

    // The plugin that stays checks the MPS pod again within this time, and must leave it alone.
    cluster.run(&format!("{UPGRADE} {flags},image.tag=typo; sleep 10"));
    cluster.run("kubectl apply -f deploy/sharing/mps.yaml");
    assert_ne!(cluster.exec("mps-a", DAEMON_PID), "");
    assert_eq!(cluster.run(MPS_POD), new);
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
}
