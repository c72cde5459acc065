//! A device goes to its next pod only when it is clean.

use gpu_sim::{Effect, Process};
use serde_json::json;
use testkit::{Host, Kubelet, assert_has, names_in, wait_until};

use crate::mig::{small, wait_for_count};
use crate::{METRICS, admin_claim, host_with, run_on_gpu};

/// Runs a claim with a pod from its prepare to its unprepare.
fn use_device(host: &Host, kubelet: &Kubelet, device: &str, meanwhile: impl FnOnce()) {
    let claim = host.claim("last", &[device]);
    let pod = host.run_pod(&claim);
    kubelet.prepare(&claim).unwrap();
    meanwhile();
    drop(pod);
    kubelet.unprepare(&claim).unwrap();
}

fn wait_for_a_level(host: &Host, gpu: usize) {
    wait_until("the first sample", || host.state(&format!("hand-over/{}.json", host.uuid(gpu))).exists());
}

#[test]
fn a_process_that_outlasts_a_claim_keeps_the_next_pod_waiting_and_the_gpu_withdrawn() {
    let host = host_with("h100", 2);
    let (plugin, kubelet) = host.start(&[METRICS]);
    let escaped = host.start_named_process("team", "escaped", "python");
    use_device(&host, &kubelet, "gpu-0", || run_on_gpu(&host, 0, None, &escaped, 1000));

    let (next, named) = (
        host.claim("next", &["gpu-0"]),
        format!("process {} (\"python\") in pod team/escaped", escaped.pid()),
    );
    assert_has(
        kubelet.prepare(&next).unwrap_err(),
        format!("gpu-0 can't be used now: {named} still has a context on it"),
    );
    host.wait_for_event(&format!("gpu-0 is withdrawn: {named}"));
    host.wait_for_devices(&["gpu-1"]);
    let unclaimed = |gpu, count| {
        format!(
            r#"nvidia_dra_device_unclaimed_processes{{device="gpu-{gpu}",uuid="{}"}} {count}.0"#,
            host.uuid(gpu)
        )
    };
    [unclaimed(0, 1), unclaimed(1, 0)].iter().for_each(|line| plugin.wait_for_metric(line));
    plugin.wait_for_metric(&format!(r#"nvidia_dra_gpu_clean{{gpu="gpu-0",uuid="{}"}} 0"#, host.uuid(0)));
    kubelet.prepare(&admin_claim(&host, "admin", "gpu-0")).unwrap();

    drop(plugin);
    let (_plugin, kubelet) = host.start(&[]);
    assert_has(kubelet.prepare(&next).unwrap_err(), &named);
    host.sim().exit(0, escaped.pid(), 0).unwrap();
    host.wait_for_event("gpu-0 is clean again");
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    kubelet.prepare(&next).unwrap();
}

#[test]
fn each_leftover_process_is_named_in_turn_even_if_it_has_a_graphics_context_too() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&["--consumable-shares=2"]);
    let pods = ["first", "second"].map(|name| host.start_named_process("team", name, "python"));
    let share = crate::sharing::share_claim(&host, "last", "gpu-0", json!({"shares": "1"}), &[]);
    kubelet.prepare(&share).unwrap();
    pods.iter().for_each(|pod| run_on_gpu(&host, 0, None, pod, 1000));
    host.sim().update_gpu(0, |gpu| gpu.graphics_processes = gpu.processes.clone()).unwrap();
    kubelet.unprepare(&share).unwrap();
    for (pod, name) in pods.iter().zip(["first", "second"]) {
        host.wait_for_event(&format!("in pod team/{name} still has a context on it"));
        host.sim().exit(0, pod.pid(), 0).unwrap();
    }
    host.wait_for_event("gpu-0 is clean again");
}

#[test]
fn a_plugin_outside_the_hosts_pid_namespace_says_so() {
    let host = host_with("h100", 1);
    testkit::link(host.path("host/proc/self"), "1");
    let _running = host.start(&[]);
    host.wait_for_event("the plugin is not in the host's PID namespace");
}

#[test]
fn the_last_holders_own_process_is_named() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let (claim, pod) =
        (host.claim("last", &["gpu-0"]), host.start_named_process("default", "stuck", "python"));
    host.edit_claim(&claim, |claim| {
        claim["status"]["reservedFor"] = json!([{"resource": "pods", "name": "stuck", "uid": pod.uid}])
    });
    kubelet.prepare(&claim).and_then(|_| kubelet.unprepare(&claim)).unwrap();
    host.wait_for_event(&format!("process {} (\"python\") in pod default/stuck", pod.pid()));
    host.wait_for_devices(&[]);
}

#[test]
fn a_process_with_no_claim_is_found_in_the_background_and_costs_only_its_partition() {
    for flags in [&[][..], &["--feature-gates=NVMLDeviceHealthCheck=false"]] {
        let host = host_with("h100", 1);
        host.sim().partition(0, "1g.10gb@0 1g.10gb@1").unwrap();
        host.sim().run(0, Process { pid: 77, memory_mib: 10, utilization: 0, instance: Some(7) }).unwrap();
        let (_plugin, kubelet) = host.start(flags);
        host.wait_for_event("the partition at slice 0 of gpu-0 is withdrawn: process 77 (\"\") on the host");
        host.wait_for_devices(&[&small(1)]);
        kubelet.prepare(&host.claim("beside", &[&small(1)])).unwrap();
        assert!(kubelet.prepare(&host.claim("on-it", &[&small(0)])).is_err());
    }
}

#[test]
fn memory_well_above_its_level_before_the_claim_withdraws_the_gpu_until_a_reset() {
    let host = host_with("h100", 1);
    host.sim().exit(0, 0, 2000).unwrap();
    let (_plugin, kubelet) = host.start(&["--device-wait-time=0"]);
    wait_for_a_level(&host, 0);
    use_device(&host, &kubelet, "gpu-0", || host.sim().exit(0, 0, 400).unwrap());
    let next = host.claim("next", &["gpu-0"]);
    kubelet.prepare(&next).and_then(|_| kubelet.unprepare(&next)).unwrap();

    use_device(&host, &kubelet, "gpu-0", || host.sim().exit(0, 0, 1000).unwrap());
    assert_has(kubelet.prepare(&next).unwrap_err(), "3400 MiB of its memory are in use by no process");
    host.wait_for_devices(&[]);
    host.annotate(json!({"gpu.nvidia.com/reset": "gpu-0"}));
    host.wait_for_event("gpu-0 is clean again");
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn memory_proves_nothing_where_it_is_a_numa_node() {
    let host = host_with("gb200", 1);
    let (_plugin, kubelet) = host.start(&[]);
    wait_for_count(&host, 1);
    use_device(&host, &kubelet, "gpu-0", || host.sim().exit(0, 0, 50_000).unwrap());
    kubelet.prepare(&host.claim("next", &["gpu-0"])).unwrap();
}

#[test]
fn admin_access_an_exempt_namespace_an_nvml_client_and_a_display_server_do_not_count() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&["--enforcement-exempt-namespaces=monitoring"]);
    wait_for_a_level(&host, 0);
    let admin = admin_claim(&host, "admin", "gpu-0");
    let pods = [host.run_pod(&admin), host.start_named_process("monitoring", "diagnosis", "dcgmi")];
    kubelet.prepare(&admin).unwrap();
    let mut client = host.sim().start_daemon(gpu_sim::Daemon::Dcgm).unwrap();
    use_device(&host, &kubelet, "gpu-0", || {
        pods.iter().for_each(|pod| run_on_gpu(&host, 0, None, pod, 4000));
        let display = Process { pid: 5, memory_mib: 4000, utilization: 1, instance: None };
        let desktop = Process { pid: 6, memory_mib: 100, ..display };
        host.sim()
            .update_gpu(0, |gpu| gpu.graphics_processes.extend([display, desktop]))
            .and_then(|()| host.sim().run(0, desktop))
            .and_then(|()| client.update())
            .unwrap();
    });
    kubelet.prepare(&host.claim("next", &["gpu-0"])).unwrap();
}

#[test]
fn a_gpu_that_cannot_be_checked_is_not_clean() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let fail = || host.sim().fail("nvmlDeviceGetComputeRunningProcesses", Effect::Unknown, None).unwrap();
    use_device(&host, &kubelet, "gpu-0", fail);
    assert_has(
        kubelet.prepare(&host.claim("next", &["gpu-0"])).unwrap_err(),
        "its processes can't be checked",
    );
    host.wait_for_devices(&[]);
    host.sim().repair().unwrap();
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn once_the_background_check_is_done_a_prepare_starts_no_nvml() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    use_device(&host, &kubelet, "gpu-0", || {});
    wait_until("the check", || names_in(host.state("hand-over").join(host.uuid(0))).is_empty());
    host.sim().fail("nvmlInitWithFlags", Effect::Unknown, None).unwrap();
    kubelet.prepare(&host.claim("next", &["gpu-0"])).unwrap();
}

#[test]
fn one_flag_turns_the_check_off_and_publishes_what_it_had_withdrawn() {
    let host = host_with("h100", 1);
    host.sim().occupy(0, None).unwrap();
    let (plugin, _) = host.start(&[]);
    host.wait_for_event("gpu-0 is withdrawn");
    host.wait_for_devices(&[]);
    plugin.terminate();
    let (_plugin, kubelet) = host.start(&["--skip-hand-over-check"]);
    host.wait_for_devices(&["gpu-0"]);
    use_device(&host, &kubelet, "gpu-0", || {});
    kubelet.prepare(&host.claim("next", &["gpu-0"])).unwrap();
}

#[test]
fn a_check_is_done_once_the_claim_has_left_this_gpu_even_if_it_now_has_another() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&host.claim("moved", &["gpu-1"])).unwrap();
    let due = host.state(&format!("hand-over/{}/uid-moved", host.uuid(0)));
    testkit::write(&due, "");
    kubelet.prepare(&host.claim("next", &["gpu-0"])).unwrap();
    assert!(!due.exists());
}
