//! A failure or a kill at each step of making and destroying a partition.

use std::fs::File;
use std::time::Duration;

use gpu_sim::Effect;
use testkit::{Host, assert_has, wait_until};

use super::{ON_DEMAND, mig_mode, names, partitions, small, wait_for_count};
use crate::{NOTHING, host_with};

/// Each step, and how many GPU instances and compute instances exist when it is reached.
const MAKING: [(&str, (usize, usize)); 6] = [
    ("nvmlDeviceGetHandleByPciBusId_v2", (0, 0)),
    ("nvmlDeviceSetMigMode", (0, 0)),
    ("nvmlDeviceCreateGpuInstanceWithPlacement", (0, 0)),
    ("nvmlGpuInstanceGetComputeInstanceProfileInfo", (1, 0)),
    ("nvmlGpuInstanceCreateComputeInstance", (1, 0)),
    ("nvmlDeviceGetAttributes_v2", (1, 1)),
];
const DESTROYING: [(&str, (usize, usize)); 4] = [
    ("nvmlDeviceGetGpuInstanceById", (1, 1)),
    ("nvmlComputeInstanceDestroy", (1, 1)),
    ("nvmlGpuInstanceDestroy", (1, 0)),
    ("nvmlDeviceSetMigMode", (0, 0)),
];

fn instances(host: &Host) -> (usize, usize) {
    let mig = &host.sim().state().unwrap().gpus[0].mig;
    (mig.instances.len(), mig.devices().count())
}

#[track_caller]
fn assert_as_new(host: &Host, step: &str) {
    assert_eq!((instances(host), mig_mode(host, 0)), ((0, 0), (false, false)), "after {step}");
    assert_eq!(host.claim_files(), NOTHING, "after {step}");
}

#[test]
fn a_failure_while_making_is_taken_back_at_once_where_nvml_allows_and_otherwise_at_unprepare() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    wait_for_count(&host, 26);
    let claim = host.claim("a", &[&small(0)]);
    for (call, _) in MAKING {
        host.sim().fail(call, Effect::Unknown, None).unwrap();
        assert_has(kubelet.prepare(&claim).unwrap_err(), call);
        // Destroying needs these two as well.
        if !call.ends_with("ProfileInfo") && !call.contains("Attributes") {
            assert_eq!((instances(&host), mig_mode(&host, 0)), ((0, 0), (false, false)), "{call}");
        }
        host.sim().repair().unwrap();
        kubelet.unprepare(&claim).unwrap();
        assert_as_new(&host, call);
    }
}

#[test]
fn when_a_claims_last_partition_fails_its_first_goes_too() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    host.sim().fail("nvmlGpuInstanceCreateComputeInstance", Effect::Unknown, Some(1)).unwrap();
    kubelet.prepare(&host.claim("a", &[&small(0), "gpu-1-mig-1g10gb-19-0"])).unwrap_err();
    assert_eq!([partitions(&host, 0), partitions(&host, 1)], [NOTHING; 2]);
}

#[test]
fn a_failure_while_destroying_lets_the_pod_go_and_keeps_the_place_unschedulable_until_it_is_over() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claim = host.claim("a", &[&small(0)]);
    let failures = DESTROYING[..3].iter().map(|(call, left)| (*call, *left)).chain([("in use", (1, 1))]);
    for (cause, left) in failures {
        kubelet.prepare(&claim).unwrap();
        match cause {
            "in use" => host.sim().occupy(0, Some(7)).unwrap(),
            call => host.sim().fail(call, Effect::Unknown, None).unwrap(),
        }
        kubelet.unprepare(&claim).unwrap();
        host.wait_for_event("unschedulable until they are restored");
        assert_eq!(instances(&host), left);
        assert_has(kubelet.prepare(&host.claim("rival", &[&small(0)])).unwrap_err(), "held");
        assert_has(kubelet.prepare(&claim).unwrap_err(), cause);
        // The whole GPU, and the seven partitions that have the first slice.
        assert!(!names(&wait_for_count(&host, 18)).contains(&small(0).as_str()));

        host.sim().repair().unwrap();
        wait_until("the release", || host.claim_files().is_empty());
        assert_as_new(&host, cause);
        wait_for_count(&host, 26);
    }
}

#[test]
fn after_a_kill_at_any_step_the_next_call_finishes_or_undoes_the_work() {
    let steps = MAKING.map(|step| (true, step)).into_iter().chain(DESTROYING.map(|step| (false, step)));
    let kill_at = |(is_making, (call, reached)): (bool, (&str, (usize, usize))), prepares_again: bool| {
        let host = host_with("h100", 1);
        let (plugin, kubelet) = host.start(&[ON_DEMAND]);
        let claim = host.claim("a", &[&small(0)]);
        let devices = kubelet.prepare(&claim).unwrap();
        if is_making {
            kubelet.unprepare(&claim).unwrap();
        }
        host.sim().fail(call, Effect::Hang, None).unwrap();
        std::thread::scope(|scope| {
            if is_making {
                scope.spawn(|| kubelet.prepare_all(std::slice::from_ref(&claim), Duration::from_secs(600)));
            } else {
                scope.spawn(|| kubelet.unprepare(&claim));
            }
            let hanging = || std::fs::read_to_string(host.path("root").join(gpu_sim::model::state::HANGING));
            wait_until(call, || {
                hanging().is_ok_and(|hanging| hanging.lines().any(|line| line == call))
                    && instances(&host) == reached
            });
            drop(plugin);
        });
        // The worker ends a moment after the plugin, and would otherwise finish its call after the repair.
        wait_until("the worker's end", || {
            File::open(host.path("root/gpu-sim/clients")).unwrap().try_lock().is_ok()
        });
        host.sim().repair().unwrap();

        let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
        if prepares_again {
            assert_eq!((kubelet.prepare(&claim), instances(&host)), (Ok(devices), (1, 1)), "{call}");
        }
        kubelet.unprepare(&claim).unwrap();
        assert_as_new(&host, call);
    };
    steps.for_each(|step| [false, true].into_iter().for_each(|prepares_again| kill_at(step, prepares_again)));
}

#[test]
fn a_call_that_misses_its_deadline_is_killed_and_its_work_undone() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND, "--nvml-timeout=2"]);
    host.sim().fail("nvmlGpuInstanceCreateComputeInstance", Effect::Hang, None).unwrap();
    assert_has(kubelet.prepare(&host.claim("a", &[&small(0)])).unwrap_err(), "no answer within 12s");
    assert_eq!(instances(&host), (0, 0));
}

#[test]
fn another_nvml_client_blocks_a_mode_change_which_then_does_not_stay_pending() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let (part, whole) = (host.claim("part", &[&small(0)]), host.claim("whole", &["gpu-0"]));
    let monitor = File::open(host.path("root/gpu-sim/holders/0")).unwrap();
    monitor.lock_shared().unwrap();
    assert_has(kubelet.prepare(&part).unwrap_err(), "Stop whatever has the GPU open");
    assert_eq!(mig_mode(&host, 0), (false, false));

    monitor.unlock().unwrap();
    kubelet.prepare(&part).unwrap();
    monitor.lock_shared().unwrap();
    kubelet.unprepare(&part).unwrap();
    assert_has(kubelet.prepare(&whole).unwrap_err(), "Stop whatever has the GPU open");
    assert_eq!(mig_mode(&host, 0), (true, true));

    monitor.unlock().unwrap();
    kubelet.prepare(&whole).unwrap();
    assert_eq!(mig_mode(&host, 0), (false, false));
}

#[test]
fn a_partition_that_an_operator_makes_after_a_kill_is_not_taken_for_ours() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claim = host.claim("a", &[&small(0)]);
    host.sim().fail("nvmlDeviceCreateGpuInstanceWithPlacement", Effect::Hang, None).unwrap();
    kubelet.prepare_all(std::slice::from_ref(&claim), Duration::from_secs(3));
    drop(plugin);
    host.sim().partition(0, "1g.10gb@0").unwrap();

    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(partitions(&host, 0), ["1g.10gb@0"]);
}

#[test]
fn a_change_that_outlives_its_plugin_ends_before_the_gpu_is_checked() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claim = host.claim("a", &[&small(0)]);
    host.sim().fail("nvmlDeviceCreateGpuInstanceWithPlacement", Effect::Hang, None).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| kubelet.prepare_all(std::slice::from_ref(&claim), Duration::from_secs(600)));
        wait_until("the call", || host.path("root").join(gpu_sim::model::state::HANGING).exists());
        // A hold of our own on the worker's lock stands for a worker that is stuck in the kernel.
        let lock = host.state(&format!("locks/nvml-{}", host.uuid(0)));
        let has_it =
            |id: &String| std::fs::read_link(format!("/proc/{id}/fd/1")).is_ok_and(|target| target == lock);
        assert!(testkit::names_in("/proc").iter().any(has_it), "the worker itself must hold the lock");
        drop(plugin);
        let stuck = File::open(&lock).unwrap();
        stuck.lock().unwrap();

        let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
        let unprepare = std::thread::spawn({
            let claim = claim.clone();
            move || kubelet.unprepare(&claim)
        });
        std::thread::sleep(Duration::from_secs(1));
        host.sim().partition(0, "1g.10gb@0:").unwrap();
        stuck.unlock().unwrap();
        unprepare.join().unwrap().unwrap();
    });
    assert_as_new(&host, "the late creation");
}

#[test]
fn a_gpu_that_turns_out_to_need_a_reset_is_no_longer_published_in_parts() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    host.sim().fail("nvmlDeviceSetMigMode", Effect::NotSupported, None).unwrap();
    assert_has(kubelet.prepare(&host.claim("a", &[&small(0)])).unwrap_err(), "only with a GPU reset");
    host.wait_for_devices(&["gpu-0"]);
    host.sim().reboot().unwrap();
    wait_for_count(&host, 26);
}

#[test]
fn tearing_down_many_partitions_raises_no_event() {
    let host = host_with("h100", 3);
    let (plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claims_of = |gpu| {
        let claim = |at| host.claim(&format!("c{gpu}-{at}"), &[&format!("gpu-{gpu}-mig-1g10gb-19-{at}")]);
        Vec::from_iter((0..7).map(claim))
    };
    let claims = [0, 1, 2].map(claims_of);
    claims.iter().flatten().for_each(|claim| drop(kubelet.prepare(claim).unwrap()));
    // A scan asks this between listing a GPU's partitions and reading their capability files.
    host.sim().fail("nvmlDeviceGetRemappedRows", Effect::Delay(250), None).unwrap();
    std::thread::scope(|scope| {
        for of_gpu in &claims {
            scope.spawn(|| of_gpu.iter().for_each(|claim| kubelet.unprepare(claim).unwrap()));
        }
    });
    assert!(!plugin.log().contains("is left out"));
}
