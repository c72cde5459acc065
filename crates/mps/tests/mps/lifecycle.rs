//! Daemon specs that are added, changed and withdrawn.

use std::fs::File;

use mps::Error;

use crate::*;

const PERCENTAGE: &str = "get_default_active_thread_percentage";

#[test]
fn a_daemon_has_its_limits_when_ready_and_leaves_nothing() {
    let host = Host::new();
    host.mps.want("a", &host.daemon).unwrap();
    assert_eq!(host.mps.status("a").unwrap(), Status::Unsupervised);
    let _supervisor = host.supervise();
    host.await_status("a", &Status::Ready);
    assert_eq!(host.ask("a", PERCENTAGE), "40.0");
    assert_eq!(host.ask("a", "get_default_device_pinned_mem_limit 0"), "2G");
    assert!(File::open(&host.daemon.volume).unwrap().try_lock().is_err());
    assert!(host.mps.wait_until_gone("a", TIMEOUT).is_err());

    let pids = host.pids("a");
    host.end("a");
    assert_eq!(pids.map(is_alive), [false; 2]);
    assert_eq!((host.mps.status("a").unwrap(), host.mps.ids().unwrap().len()), (Status::Unwanted, 0));
}

#[test]
fn an_equal_spec_changes_nothing_and_another_is_not_ready_before_it_holds() {
    let host = Host::new();
    let _supervisor = host.supervise();
    host.start("a", &host.daemon);
    let pids = host.pids("a");
    host.start("a", &host.daemon);
    assert_eq!(host.pids("a"), pids);

    for percentage in 1..4 {
        host.start("a", &DaemonSpec { thread_percentage: Some(percentage), ..host.daemon.clone() });
        assert_eq!(host.ask("a", PERCENTAGE), format!("{percentage}.0"));
        host.mps.withdraw("a").unwrap();
    }
}

#[test]
fn a_partition_is_served_and_after_a_reboot_its_spec_is_not() {
    let host = Host::new();
    host.node.partition(1, "1g.10gb").unwrap();
    let gpu = host.node.state().unwrap().gpus.remove(1);
    let (instance, compute) = gpu.mig.devices().next().unwrap();
    let uuid = gpu_sim::model::mig::uuid(&gpu.uuid, instance, compute);
    let daemon = DaemonSpec { devices: vec![Device { uuid, memory_limit_mib: None }], ..host.daemon.clone() };
    let supervisor = host.supervise();
    host.start("mig", &daemon);
    let earlier = host.control_pid("mig");

    drop(supervisor);
    host.node.reboot().unwrap();
    let _supervisor = host.supervise();
    host.start("other", &host.daemon);
    host.await_failure("mig", "earlier boot");
    assert_eq!(host.control_pid("mig"), earlier);
    host.mps.want("mig", &daemon).unwrap();
    host.await_failure("mig", "no CUDA-capable device is detected");
}

#[test]
fn multi_user_mode_needs_a_driver_that_has_it() {
    let [new, old] = ["580.95.05", "550.163.01"].map(Host::with_driver);
    let _supervisors = [new.supervise(), old.supervise()];
    new.start("a", &DaemonSpec { multi_user: true, ..new.daemon.clone() });
    old.mps.want("a", &DaemonSpec { multi_user: true, ..old.daemon.clone() }).unwrap();
    old.await_failure("a", "this driver has no multi-user MPS");
}

#[test]
fn what_cannot_work_is_refused_at_once() {
    let host = Host::new();
    let deep = directory_in(&host.root.path().join("x".repeat(80)));
    for (result, cause) in [
        (host.mps.want("../a", &host.daemon), "no MPS ID"),
        (
            host.mps.want("a", &DaemonSpec { devices: Vec::new(), ..host.daemon.clone() }),
            "at least one device",
        ),
        (deep.want("a", &host.daemon), "shorter MPS directory"),
    ] {
        assert!(matches!(&result, Err(Error::Invalid(why)) if why.contains(cause)), "{result:?}");
    }
    assert!(host.mps.ids().unwrap().is_empty());
}
