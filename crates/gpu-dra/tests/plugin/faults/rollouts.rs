//! What halts a rollout, and what must not.

use gpu_sim::Effect;
use serde_json::json;
use testkit::{Host, names_in, probe, stdout_of};

use super::wait_for_taints;
use crate::{NOTHING, PROGRAM, host_with};

const TYPO: [&str; 2] = ["--nvidia-driver-root=/run/nvidia/drivr", "--container-driver-root=/nonexistent"];

#[test]
fn a_new_pod_without_a_driver_does_not_register_while_the_old_one_serves() {
    let host = host_with("h100", 1);
    let (old, _) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    let specs = host.specs();
    let mut new = host.launch(&[TYPO[0], TYPO[1], "--healthcheck-port=0"]);
    host.wait_for_event("no usable driver at the host's /run/nvidia/drivr (Helm value nvidiaDriverRoot)");
    assert_eq!(["liveness", "readiness"].map(|service| probe(new.port("probes"), service)), [true, false]);
    assert_eq!((names_in(host.path("registry")).len(), host.specs()), (1, specs));

    // Without a plugin, no pod could end.
    old.terminate();
    new.wait_for_socket();
}

#[test]
fn nvml_that_fails_only_for_the_new_pod_halts_it_until_it_works() {
    let host = host_with("h100", 1);
    let _old = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    host.sim().fail("nvmlInit", Effect::Unknown, None).unwrap();
    let mut new = host.launch(&[]);
    host.wait_for_event("the rollout halts here");
    host.sim().repair().unwrap();
    new.wait_for_socket();
}

#[test]
fn a_fault_that_the_old_pod_finds_later_ends_the_halt() {
    let host = host_with("h100", 1);
    let _old = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    host.sim().fail("nvmlInit", Effect::Unknown, None).unwrap();
    let mut new = host.launch(&[]);
    host.wait_for_event("the rollout halts here");
    host.sim().xid(0, 48).unwrap();
    new.wait_for_socket();
    assert!(!new.log().contains("now publishes"));
}

#[test]
fn force_faults_exclusions_maintenance_and_a_node_without_gpus_halt_none() {
    type Step = fn(&Host);
    let cases: [(Step, &[&str]); 4] = [
        (|_| {}, &[TYPO[0], TYPO[1], "--force-rollout"]),
        (
            |host| {
                host.sim().xid(0, 119).unwrap();
                wait_for_taints(host, &["gpu-0 xid=119"]);
                host.sim().fail("nvmlInit", Effect::Unknown, None).unwrap();
            },
            &[],
        ),
        (|host| host.annotate(json!({"gpu.nvidia.com/exclude": host.uuid(0)})), &[]),
        (|host| host.annotate(json!({"gpu.nvidia.com/maintenance": "true"})), &TYPO),
    ];
    for (change, flags) in cases {
        let host = host_with("h100", 1);
        let _old = host.start(&[]);
        host.wait_for_devices(&["gpu-0"]);
        change(&host);
        host.start(flags);
    }
    let host = Host::bare(PROGRAM);
    let _old = host.start(&[]);
    host.wait_for_devices(&[]);
    host.start(&TYPO).0.wait_for_log("no NVIDIA driver under /run/nvidia/drivr");
    assert!(!host.api.events().concat().contains("halts"));
}

#[test]
fn clean_node_keeps_a_node_with_claims_and_otherwise_removes_every_file() {
    let host = host_with("l4", 1);
    let clean = || stdout_of(host.command().args(["clean-node", "--gpu-clique-label-enabled=false"]));
    let ((plugin, kubelet), claim) = (host.start(&[]), host.claim("a", &["gpu-0"]));
    let devices = kubelet.prepare(&claim).unwrap();
    plugin.terminate();
    clean();
    assert!(host.edits(&devices).is_some() && host.state("volumes").exists());

    let (plugin, kubelet) = host.start(&[]);
    kubelet.unprepare(&claim).unwrap();
    plugin.terminate();
    for _ in 0..2 {
        clean();
        assert_eq!([names_in(host.state("")), names_in(host.path("cdi"))], [NOTHING; 2]);
    }
}
