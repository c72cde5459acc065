//! The life of the rules: installed, changed, found again, filled up and removed.

use std::process::Command;
use std::sync::Barrier;
use std::thread;

use device_cgroup::{
    Device, Error, Guard, Hierarchy, Level, MAX_DEPTH, MAX_ENTRIES, MAX_GUARDS, MAX_VIOLATIONS, Mode, Rules,
    Violation,
};
use e2e::with_own_mounts;
use testkit::stdout_of;

use super::fixture::{CONTROL, GPUS, MAJOR, NONE, PROBE_SCRIPT, Tree, policy, remove};

#[test]
#[ignore = "needs root: run hack/test"]
fn rules_need_no_process_and_go_with_one_call() {
    let tree = Tree::new();
    let (root, job) = (tree.cgroup("pods"), tree.cgroup("pods/job"));
    let (mut inside, mut outside) = (tree.probe(&job), tree.probe(&tree.cgroup("host")));
    assert!(Rules::find(&root).unwrap().is_none());

    // No descriptor outlasts this line, just as none outlasts a process.
    Rules::install(&root, &policy(Mode::Enforce)).unwrap().grant(&job, &GPUS[..1]).unwrap();
    assert_eq!((inside.gpus(), outside.gpus()), (vec![0], vec![0, 1, 2]));

    let found = Rules::governing(&job).unwrap().unwrap();
    assert_eq!((found.root(), found.mode()), (&root, Mode::Enforce));
    found.grant(&job, &GPUS[2..]).unwrap();
    assert_eq!(inside.gpus(), [0, 2]);

    assert!(Rules::remove(&root).unwrap());
    assert_eq!(inside.gpus(), [0, 1, 2]);
    assert!(!Rules::remove(&root).unwrap());
    Rules::install(&root, &policy(Mode::Enforce)).unwrap();
    assert_eq!(inside.gpus(), NONE);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_read_only_view_of_the_host_is_enough() {
    let tree = Tree::new();
    let mut probe = tree.probe(&tree.cgroup("pods/job"));
    let script = format!(r#"mount -o bind,ro "$1" /sys/fs/cgroup; export LC_ALL=C; {PROBE_SCRIPT}"#);
    let mut host = tree.probe_with(with_own_mounts(&script).arg(tree.root.path()));
    // It answers only once it has mounted.
    assert!(host.may_open(CONTROL));

    let root = Hierarchy::find(format!("/proc/{}/root", host.pid())).unwrap().root().join("pods");
    Rules::install(&root, &policy(Mode::Enforce)).unwrap().grant(&root.join("job"), &GPUS[..1]).unwrap();
    assert_eq!(probe.gpus(), [0]);
    assert!(Rules::remove(&root).unwrap());
}

#[test]
#[ignore = "needs root: run hack/test"]
fn no_open_is_misjudged_while_the_rules_change() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let (pod, container) = (tree.cgroup("pod"), tree.cgroup("pod/container"));
    rules.grant(&pod, &GPUS[..2]).unwrap();
    let mut probe = tree.probe(&container);
    thread::scope(|scope| {
        let changes = scope.spawn(|| {
            for round in 0..40 {
                let mut policy = policy(Mode::Enforce);
                policy.guards.push(Guard::Device(Device::character(MAJOR + 1, round)));
                let rules = Rules::install(&tree.root, &policy).unwrap();
                rules.grant(&container, &GPUS).unwrap();
                rules.revoke(&container, &GPUS[1..]).unwrap();
                rules.prune().unwrap();
            }
        });
        loop {
            assert!(probe.may_open(GPUS[0]) && !probe.may_open(GPUS[2]));
            assert!(Rules::find(&tree.root).unwrap().is_some());
            if changes.is_finished() {
                break;
            }
        }
    });
}

#[test]
#[ignore = "needs root: run hack/test"]
fn those_who_install_at_once_share_one_set_of_rules() {
    let (tree, start) = (Tree::new(), Barrier::new(GPUS.len()));
    let job = tree.cgroup("job");
    let install_and_grant = |gpu| {
        start.wait();
        tree.install(Mode::Enforce).grant(&job, &[gpu]).unwrap();
    };
    thread::scope(|scope| GPUS.into_iter().for_each(|gpu| drop(scope.spawn(move || install_and_grant(gpu)))));
    assert_eq!(tree.probe(&job).gpus(), [0, 1, 2]);
    assert!(Rules::remove(&tree.root).unwrap() && !Rules::remove(&tree.root).unwrap());
}

#[test]
#[ignore = "needs root: run hack/test"]
fn an_audit_denies_nothing_and_names_the_pod_of_a_container_that_is_gone() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Audit);
    let container = tree.cgroup("pod/container");
    let lineage = vec![tree.cgroup("pod").id().unwrap(), container.id().unwrap()];
    rules.grant(&container, &GPUS[..2]).unwrap();

    let mut probe = tree.probe(&container);
    assert_eq!([probe.gpus(), probe.gpus()], [[0, 1, 2]; 2]);
    assert!(probe.may_open(CONTROL));
    drop(probe);
    remove(&container);
    let violation = Violation { cgroup: lineage[1], lineage, device: GPUS[2], denied: false };
    assert_eq!(rules.drain_violations().unwrap(), [violation]);
    assert_eq!(rules.drain_violations().unwrap(), []);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_full_record_of_violations_changes_no_verdict() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let mut probe = tree.probe(&tree.cgroup("job"));
    assert!((0..MAX_VIOLATIONS + 10).all(|minor| !probe.may_open(Device::character(MAJOR, 1000 + minor))));
    assert_eq!(rules.drain_violations().unwrap().len(), MAX_VIOLATIONS as usize);
    assert_eq!(probe.gpus(), NONE);
    assert_eq!(rules.drain_violations().unwrap().len(), GPUS.len());
}

#[test]
#[ignore = "needs root: run hack/test"]
fn making_a_node_is_never_denied() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let script = format!(r#"echo $$ >"$0/cgroup.procs"; mknod gpu c {MAJOR} 0"#);
    stdout_of(
        Command::new("sh").args(["-ec", &script]).arg(tree.cgroup("job").path()).current_dir(tree.nodes()),
    );
    assert_eq!(rules.drain_violations().unwrap(), []);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn grants_end_with_their_cgroup_and_pruning_drops_only_those() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let (kept, ended) = (tree.cgroup("pod/kept"), tree.cgroup("pod/ended"));
    let ended_id = ended.id().unwrap();
    rules.grant(&kept, &GPUS[..1]).unwrap();
    rules.grant(&ended, &GPUS[1..2]).unwrap();
    rules.set_exempt(&ended, true).unwrap();
    remove(&ended);
    assert!(matches!(rules.grant(&ended, &GPUS), Err(Error::NoCgroup(_))));
    assert_eq!(tree.probe(&tree.cgroup("pod/ended")).gpus(), NONE);

    let gone = Level { cgroup: None, devices: [GPUS[1]].into(), exempt: true };
    assert_eq!(rules.prune().unwrap(), [(ended_id, gone)].into());
    let left = Level { cgroup: Some(kept.clone()), devices: [GPUS[0]].into(), exempt: false };
    assert_eq!(rules.levels().unwrap(), [(kept.id().unwrap(), left)].into());
}

#[test]
#[ignore = "needs root: run hack/test"]
fn full_rules_make_room_from_cgroups_that_are_gone() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let (greedy, job) = (tree.cgroup("greedy"), tree.cgroup("job"));
    rules
        .grant(&greedy, &Vec::from_iter((1..MAX_ENTRIES).map(|minor| Device::character(MAJOR, minor))))
        .unwrap();
    assert!(matches!(rules.grant(&job, &GPUS[..1]), Err(Error::Full)));
    rules.grant(&greedy, &GPUS[1..]).unwrap();

    remove(&greedy);
    rules.grant(&job, &GPUS[..1]).unwrap();
    assert_eq!(tree.probe(&job).gpus(), [0]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_kernel_takes_the_largest_policy_and_a_larger_one_changes_nothing() {
    let tree = Tree::new();
    let mut probe = tree.probe(&tree.cgroup("job"));
    let guards = (2..).map(|minor| Guard::Device(Device::character(MAJOR, minor))).take(MAX_GUARDS).collect();
    let mut policy = device_cgroup::Policy { mode: Mode::Enforce, guards };
    Rules::install(&tree.root, &policy).unwrap();
    policy.guards.push(Guard::Device(GPUS[0]));
    assert!(matches!(Rules::install(&tree.root, &policy), Err(Error::TooManyGuards(_))));
    assert_eq!(probe.gpus(), [0, 1]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_grant_is_refused_where_it_would_have_no_effect() {
    let tree = Tree::new();
    let root = tree.cgroup("pods");
    let rules = Rules::install(&root, &policy(Mode::Enforce)).unwrap();
    let deepest = format!("pods{}", "/d".repeat(MAX_DEPTH.into()));
    let too_deep = tree.cgroup(&format!("{deepest}/d"));
    for cgroup in [&root, &tree.cgroup("host"), &root.join("../host"), &too_deep] {
        assert!(matches!(rules.grant(cgroup, &GPUS), Err(Error::OutOfReach { .. })), "{cgroup:?}");
    }
    rules.grant(&tree.cgroup(&deepest), &GPUS[1..2]).unwrap();
    assert_eq!(tree.probe(&too_deep).gpus(), [1]);
}
