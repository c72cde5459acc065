//! Daemons, servers, supervisors and files that fail.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use crate::*;

#[test]
fn a_daemon_that_dies_or_hangs_comes_back_in_the_same_directories() {
    let host = Host::new();
    let _supervisor = host.supervise();
    host.start("a", &host.daemon);
    let pipe = File::open(host.mps.pipe_directory("a").unwrap()).unwrap();
    let data = host.mps.shm_directory("a").unwrap().join("data");
    fs::write(&data, "kept").unwrap();

    let faults: [&dyn Fn([i32; 2]); 2] = [&|_| host.node.crash_mps().unwrap(), &|pids| {
        pids.into_iter().for_each(|pid| signal(pid, Signal::STOP))
    }];
    for fault in faults {
        let pids = host.pids("a");
        fault(pids);
        host.await_restart("a", pids[0]);
        assert_eq!(pids.map(is_alive), [false; 2]);
        assert_eq!(host.ask("a", "get_default_active_thread_percentage"), "40.0");
    }
    assert!(pipe.metadata().unwrap().nlink() > 0 && data.exists());
}

#[test]
fn a_failed_start_reports_the_daemons_output_and_is_tried_again() {
    let host = Host::new();
    host.node.refuse_mps("out of sockets").unwrap();
    let _supervisor = host.supervise();
    host.mps.want("a", &host.daemon).unwrap();
    host.await_failure("a", "out of sockets");
    host.node.repair().unwrap();
    host.await_status("a", &Status::Ready);
}

#[test]
fn a_killed_supervisor_takes_its_daemons_along_and_the_next_restores_them() {
    let host = Host::new();
    let first = host.supervise();
    host.start("a", &host.daemon);
    let pids = host.pids("a");
    let second = host.supervise();
    host.start("b", &host.daemon);
    assert_eq!(host.pids("a"), pids);
    let other = host.pids("b");

    // This server won't notice that its daemon is gone.
    signal(pids[1], Signal::STOP);
    drop(first);
    host.await_restart("a", pids[0]);
    host.await_restart("b", other[0]);
    assert_eq!(pids.map(is_alive), [false; 2]);

    let pids = host.pids("a");
    drop(second);
    host.await_status("a", &Status::Unsupervised);
    ["a", "b"].into_iter().for_each(|id| host.end(id));
    assert_eq!((pids.map(is_alive), host.mps.ids().unwrap().len()), ([false; 2], 0));
}

#[test]
fn a_supervisor_clears_what_was_withdrawn_in_its_absence() {
    let host = Host::new();
    let supervisor = host.supervise();
    host.start("a", &host.daemon);
    drop(supervisor);
    host.mps.withdraw("a").unwrap();
    let _supervisor = host.supervise();
    eventually(|| host.mps.ids().unwrap(), |ids| ids.is_empty());
}

#[test]
fn a_damaged_spec_or_a_missing_program_costs_only_itself() {
    let host = Host::new();
    host.mps.want("bare", &DaemonSpec { volume: host.node.root().into(), ..host.daemon.clone() }).unwrap();
    fs::write(host.root.path().join("mps/wishes/damaged"), b"{\xff").unwrap();
    let _supervisor = host.supervise();
    host.start("sound", &host.daemon);
    host.await_failure("bare", "the node needs the driver's MPS programs");
    host.await_failure("damaged", "damaged");
    host.start("damaged", &host.daemon);
}
