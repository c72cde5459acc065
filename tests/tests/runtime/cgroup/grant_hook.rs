//! `gpu-dra-hook grant`, under runc and by itself.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use device_cgroup::{Cgroup, Device, Hierarchy, MAX_DEPTH, MAX_ENTRIES, Mode, Rules};
use e2e::{Container, program, test_root, with_own_mounts};
use hook::Grant;
use serde_json::json;
use testkit::{assert_has, complaint_of};

use super::fixture::{CONTROL, GPUS, MAJOR, NONE, PROBE_SCRIPT, Probe, Tree, policy, remove};

/// A container whose runtime sees cgroup v2 alone and allows every device, with a hook for each of `grants`.
fn privileged(tree: &Tree, cgroup: &str, grants: &[&[Device]]) -> Container {
    let mut container = Container::plain(&test_root("base"));
    let (hierarchy, cgroup) = (Hierarchy::find("/").unwrap(), tree.root.join(cgroup));
    container.before_runtime = mount_as_only_hierarchy(hierarchy.root());
    let from_top = cgroup.path().strip_prefix(hierarchy.root().path()).unwrap();
    container.config["linux"]["cgroupsPath"] = json!(Path::new("/").join(from_top));
    container.config["linux"]["resources"] = json!({"devices": [{"allow": true, "access": "rwm"}]});
    container
        .push("/mounts", json!({"destination": tree.nodes(), "source": tree.nodes(), "options": ["bind"]}));
    for devices in grants {
        container.add_hook(Grant { devices: devices.to_vec() }.to_arguments());
    }
    container
}

fn start(tree: &Tree, container: &mut Container) -> Probe {
    tree.probe_with(&mut container.command(&["sh", "-c", PROBE_SCRIPT]))
}

/// Shell commands after which a hybrid host looks like one with cgroup v2 alone, whose top is `top`.
fn mount_as_only_hierarchy(top: &Cgroup) -> String {
    format!("mount --bind '{}' /sys/fs/cgroup\n", top.path().display())
}

/// The hook alone, granting GPU 1 to a process, at the end of a shell script.
fn hook_after(script: &str, tree: &Tree, pid: u32) -> Command {
    let state = tree.nodes().join("state.json");
    fs::write(&state, json!({"ociVersion": "1.2.0", "id": "c", "pid": pid}).to_string()).unwrap();
    let mut command = with_own_mounts(&format!(r#"{script} "$@""#));
    command.arg(program("gpu-dra-hook")).args(&Grant { devices: vec![GPUS[1]] }.to_arguments()[1..]);
    command.stdin(File::open(state).unwrap());
    command
}

#[track_caller]
fn warnings_of(mut hook: Command) -> String {
    let output = hook.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_privileged_container_opens_what_its_hooks_grant_and_no_more() {
    let tree = Tree::new();
    tree.install(Mode::Enforce);
    let systemd = "kubepods-burstable.slice/kubepods-burstable-pod1.slice/cri-containerd-ID.scope";
    for naming in ["burstable/pod1/ID", systemd] {
        let mut claimant = privileged(&tree, &naming.replace("ID", "a"), &[&GPUS[..1], &[GPUS[0], GPUS[2]]]);
        let mut running = start(&tree, &mut claimant);
        assert_eq!(running.gpus(), [0, 2]);

        let mut unclaimed = privileged(&tree, &naming.replace("ID", "b"), &[]);
        let mut sidecar = start(&tree, &mut unclaimed);
        assert_eq!((sidecar.gpus(), sidecar.may_open(CONTROL)), (NONE.into(), true));

        drop(running);
        assert_eq!(start(&tree, &mut claimant).gpus(), [0, 2], "after a restart");
    }
    let granted: Vec<_> = Rules::find(&tree.root).unwrap().unwrap().prune().unwrap().into_values().collect();
    assert_eq!(Vec::from_iter(granted.iter().map(|level| level.devices.len())), [2; 4]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_claim_does_not_narrow_an_exempt_pod() {
    let tree = Tree::new();
    tree.install(Mode::Enforce).set_exempt(&tree.cgroup("monitor"), true).unwrap();
    let gpus_in = |cgroup| start(&tree, &mut privileged(&tree, cgroup, &[&GPUS[..1]])).gpus();
    assert_eq!(gpus_in("monitor/container"), [0, 1, 2]);
    assert_eq!(gpus_in("other/container"), [0]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_same_holds_in_this_hosts_own_layout_of_cgroups() {
    let tree = Tree::new();
    tree.install(Mode::Enforce);
    let mut container = privileged(&tree, "container", &[&GPUS[2..]]);
    let hierarchy = Hierarchy::find("/").unwrap();
    if hierarchy.root().path().ends_with("unified") {
        // With no path, runc stays below our own cgroups in v1, but starts at the mount's top in v2.
        container.config["linux"]["cgroupsPath"] = json!("");
        container.before_runtime =
            format!("mount --bind {:?} {:?}", tree.root.path(), hierarchy.root().path());
    }
    assert_eq!(start(&tree, &mut container).gpus(), [2]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_runtimes_own_program_stays_in_force() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let mut container = privileged(&tree, "pod/container", &[&GPUS[..2]]);
    let allow = |minor| json!({"allow": true, "type": "c", "major": MAJOR, "minor": minor, "access": "rwm"});
    container.config["linux"]["resources"]["devices"] =
        json!([{"allow": false, "access": "rwm"}, allow(1), allow(2)]);
    let mut probe = start(&tree, &mut container);
    assert_eq!(probe.gpus(), [1]);

    // Also when ours comes, changes and goes on the very cgroup that has the runtime's.
    let own = rules.levels().unwrap().into_values().find_map(|level| level.cgroup).unwrap();
    Rules::remove(&tree.root).unwrap();
    for (mode, expected) in [(Mode::Enforce, &NONE[..]), (Mode::Audit, &[1, 2])] {
        Rules::install(&own, &policy(mode)).unwrap();
        assert_eq!(probe.gpus(), expected);
    }
    assert!(Rules::remove(&own).unwrap() && !Rules::remove(&own).unwrap());
    assert_eq!(probe.gpus(), [1, 2]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_hook_finds_the_cgroup_from_any_namespace_and_through_a_read_only_mount() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let enter =
        format!("echo $$ >'{}/cgroup.procs'; unshare --cgroup", tree.cgroup("other").path().display());
    let read_only = mount_as_only_hierarchy(&tree.root) + "mount -o remount,bind,ro /sys/fs/cgroup;";
    for (number, view) in ["", &enter, &read_only].into_iter().enumerate() {
        let cgroup = tree.cgroup(&format!(r"pod\x2d1.slice/crun-{number}.scope/container"));
        let mut probe = tree.probe(&cgroup);
        assert_eq!(warnings_of(hook_after(view, &tree, probe.pid())), "");
        assert_eq!(probe.gpus(), [1], "{view}");
        assert_eq!(rules.levels().unwrap()[&cgroup.id().unwrap()].cgroup, Some(cgroup));
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn in_full_rules_the_hook_drops_cgroups_that_are_gone_but_none_that_a_listing_misses() {
    let tree = Tree::new();
    let rules = tree.install(Mode::Enforce);
    let (hidden, ended) = (tree.cgroup("pod/hidden"), tree.cgroup("ended"));
    rules.grant(&hidden, &GPUS[..1]).unwrap();
    rules
        .grant(&ended, &Vec::from_iter((3..MAX_ENTRIES).map(|minor| Device::character(MAJOR, minor))))
        .unwrap();
    remove(&ended);

    let mut probe = tree.probe(&tree.cgroup("new"));
    let hide = format!("mount -t tmpfs tmpfs {:?};", tree.cgroup("pod").path());
    assert_eq!(warnings_of(hook_after(&hide, &tree, probe.pid())), "");
    assert_eq!((probe.gpus(), tree.probe(&hidden).gpus()), (vec![1], vec![0]));
    assert_eq!(rules.levels().unwrap().len(), 2);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn where_there_are_no_rules_the_hook_lets_the_container_start() {
    let tree = Tree::new();
    let probe = tree.probe(&tree.cgroup("pod/container"));
    let warnings = |script| warnings_of(hook_after(script, &tree, probe.pid()));
    assert_eq!(warnings(""), "");
    assert_eq!(warnings("mount -t tmpfs tmpfs /sys/fs/cgroup;"), "");
    assert_has(warnings("unshare --map-root-user"), "bpf(2) is not permitted");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_grant_that_fails_stops_the_container_unless_in_an_audit() {
    let tree = Tree::new();
    let probe = tree.probe(&tree.cgroup(&"d/".repeat(usize::from(MAX_DEPTH) + 1)));
    tree.install(Mode::Audit);
    assert_has(warnings_of(hook_after("", &tree, probe.pid())), "levels below");
    tree.install(Mode::Enforce);
    assert_has(complaint_of(&mut hook_after("", &tree, probe.pid())), "levels below");
    assert_has(complaint_of(&mut hook_after("", &tree, 0)), "it has no pid");
}
