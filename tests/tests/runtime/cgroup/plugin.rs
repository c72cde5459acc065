//! The plugin where the test cluster can't put it: among cgroups with systemd's names, and in a user namespace.

use std::fs::File;
use std::process::Command;

use device_cgroup::{Cgroup, Device, Rules};
use e2e::program;
use gpu_sim::Hardware;
use serde_json::{Value, json};
use testkit::{Host, stdout_of};

use super::fixture::{Probe, Tree};

const PLUGIN_POD: &str = "00000000-0000-0000-0000-00000000000a";
const JOB_POD: &str = "00000000-0000-0000-0000-00000000000b";

fn container(tree: &Tree, pod: &str, id: &str) -> Cgroup {
    let pod = format!("kubepods-burstable-pod{}.slice", pod.replace('-', "_"));
    tree.cgroup(&format!("kubepods.slice/kubepods-burstable.slice/{pod}/cri-containerd-{id}.scope"))
}

/// A node with two GPUs, whose cgroups are the tree's, and whose plugins start in a pod, through `launcher`.
fn host_in(tree: &Tree, launcher: &str) -> Host {
    let mut host = Host::bare(program("gpu-dra"));
    host.install(&Hardware::new("h100", 2).unwrap());
    testkit::link(host.path("host/sys/fs/cgroup"), tree.root.path());
    let (members, plugin) =
        (container(tree, PLUGIN_POD, "0").path().join("cgroup.procs"), program("gpu-dra"));
    let script = format!(
        "#!/bin/sh\necho $$ >'{}' && exec {launcher} '{}' \"$@\"",
        members.display(),
        plugin.display()
    );
    // A file that this process has written may still be open in another test's child, and then can't run.
    testkit::write(host.path("script"), script);
    stdout_of(Command::new("install").args([host.path("script"), tree.nodes().join("plugin")]));
    host.switch_to(tree.nodes().join("plugin"));
    host
}

fn gpus_of(probe: &mut Probe) -> Vec<u32> {
    (0..2).filter(|minor| probe.may_open(Device::character(195, *minor))).collect()
}

/// Does for a process what a runtime does for a new container.
fn run_grant_hooks(host: &Host, edits: &Value, probe: &Probe) {
    testkit::write(
        host.path("state"),
        json!({"ociVersion": "1.2.0", "id": "c", "pid": probe.pid()}).to_string(),
    );
    for hook in edits["hooks"].as_array().unwrap().iter().filter(|hook| hook["args"][1] == "grant") {
        let arguments =
            hook["args"].as_array().unwrap()[1..].iter().map(|argument| argument.as_str().unwrap());
        let state = File::open(host.path("state")).unwrap();
        stdout_of(Command::new(hook["path"].as_str().unwrap()).args(arguments).stdin(state));
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn under_systemds_naming_old_and_new_containers_open_only_their_claims() {
    let tree = Tree::new();
    let host = host_in(&tree, "");
    let (off, kubelet) = host.start(&[]);
    let devices = kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap();
    let [mut old, mut sidecar, mut new] =
        ["1", "2", "3"].map(|id| tree.probe(&container(&tree, JOB_POD, id)));
    let job = json!({
        "metadata": {"namespace": "default", "name": "job", "uid": JOB_POD},
        "spec": {"resourceClaims": [{"name": "a", "resourceClaimName": "a"}],
                 "containers": [{"name": "old", "resources": {"claims": [{"name": "a"}]}}]},
        "status": {"containerStatuses": [{"name": "old", "containerID": "containerd://1", "state": {"running": {}}}]},
    });
    // The stand-in serves this as the list of pods.
    host.api.put("/api/v1", json!({"metadata": {"name": "pods"}, "items": [job]}));

    let (enforcing, _kubelet) = host.start(&["--enforcement=enforce"]);
    off.terminate();
    enforcing.wait_for_log("enforcement is active");
    run_grant_hooks(&host, &host.edits(&devices).unwrap(), &new);
    assert_eq!([&mut old, &mut sidecar, &mut new].map(gpus_of), [vec![1], vec![], vec![1]]);
    for unconfined in [container(&tree, PLUGIN_POD, "0"), tree.cgroup("system.slice")] {
        assert_eq!(gpus_of(&mut tree.probe(&unconfined)), [0, 1]);
    }

    // A pod that is set to off serves claims while the rules still hold, so it must keep the hooks.
    let (off, kubelet) = host.start(&[]);
    let mut later = tree.probe(&container(&tree, JOB_POD, "4"));
    let devices = kubelet.prepare(&host.claim("b", &["gpu-0"])).unwrap();
    run_grant_hooks(&host, &host.edits(&devices).unwrap(), &later);
    assert_eq!(gpus_of(&mut later), [0]);

    enforcing.terminate();
    off.wait_for_log("its rules are removed");
    assert_eq!(gpus_of(&mut sidecar), [0, 1]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn in_a_user_namespace_the_plugin_says_once_that_it_is_inactive_and_serves_claims() {
    let tree = Tree::new();
    let host = host_in(&tree, "unshare --map-root-user");
    let (plugin, kubelet) = host.start(&["--enforcement=enforce", "--http-endpoint=127.0.0.1:0"]);
    host.wait_for_event("enforcement is inactive: bpf(2) is not permitted");
    plugin.wait_for_metric("nvidia_dra_enforcement_active{mode=\"enforce\"} 0");

    let edits = host.edits(&kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap()).unwrap();
    assert!(!edits.to_string().contains("grant"));
    assert!(Rules::find(&tree.root.join("kubepods.slice")).unwrap().is_none());
    assert_eq!(plugin.log().matches("enforcement").count(), 1);
}
