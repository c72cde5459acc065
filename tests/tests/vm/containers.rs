use std::process::Command;

use testkit::{assert_has, stdout_of, write};

use crate::engine::Setting::{Mount, NonRoot, ReadOnly, UserNamespace, Variable};
use crate::engine::{Engine, STACKS, Setting, around_a_reload, container};
use crate::node::Node;

/// With no module behind it, a node that may be opened gives "No such device or address".
const USE_THE_GPU: &str =
    "echo $(dlopen libcuda.so.1; nvidia-smi -L; ls /dev/nvidia?; cat /dev/nvidia1 2>&1)";

fn node() -> Node {
    Node::start(&[], "published")
}

#[track_caller]
fn assert_gpu_works(node: &Node, output: &str) {
    assert_has(output, "/lib64/libcuda.so.1 cuInit=0");
    assert_has(output, format!("(UUID: {}) /dev/nvidia1 cat", node.host.uuid(1)));
    assert_has(output, "No such device or address");
}

/// Returns what `script` printed on each stack.
fn gpu_works_with(settings: &[Setting], script: &str) -> Vec<String> {
    let node = node();
    let run = |stack| {
        let output = stdout_of(&mut container(&node, stack, settings, &format!("{USE_THE_GPU}; {script}")));
        assert_gpu_works(&node, &output);
        output.split_once('\n').unwrap().1.trim_end().to_owned()
    };
    STACKS.map(run).into()
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn a_plain_container_has_its_gpu_also_after_a_daemon_reload() {
    let versions = stdout_of(Command::new("sh").args(["-c", "containerd -v; stat -fc %T /sys/fs/cgroup"]));
    assert!(versions.contains(" 2.") && versions.contains("cgroup2fs"), "{versions}");
    let node = node();
    for stack in STACKS {
        around_a_reload(&node, stack, &[], USE_THE_GPU)
            .iter()
            .for_each(|output| assert_gpu_works(&node, output));
    }
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn a_read_only_root_gets_the_driver_and_stays_read_only() {
    let write = "touch /etc/a /usr/local/nvidia/a /.gpu-dra/driver/a 2>&1 | grep -c Read-only";
    assert_eq!(gpu_works_with(&[ReadOnly], write), ["3"; 4]);
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn another_user_than_root_has_the_gpu() {
    assert_eq!(gpu_works_with(&[NonRoot], "id -u"), ["1000"; 4]);
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn in_a_user_namespace_the_gpu_works_and_the_hooks_files_are_the_containers() {
    let script = "grep -c '^ *0 *[1-9]' /proc/self/uid_map; stat -c %u /etc/ld.so.cache; grep -c warning /etc/ld.so.conf.d/00* || true";
    assert_eq!(gpu_works_with(&[UserNamespace, ReadOnly], script), ["1\n0\n0"; 4]);
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn a_mount_at_the_volumes_usual_place_stays_visible() {
    write("/srv/nccl/lib64/libnccl.so.2", "");
    let settings =
        [Mount("/srv/nccl", "/usr/local/nvidia"), Variable("LD_LIBRARY_PATH=/usr/local/nvidia/lib64")];
    assert_eq!(gpu_works_with(&settings, "ls /usr/local/nvidia/lib64"), ["libnccl.so.2"; 4]);
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn a_container_in_which_cuda_could_not_load_does_not_start_and_its_user_is_told_why() {
    write("/srv/stale/libcuda.so.1", "another driver's");
    let (node, settings) = (node(), [Mount("/srv/stale", "/stale"), Variable("LD_LIBRARY_PATH=/stale")]);
    for stack in STACKS {
        let output = container(&node, stack, &settings, "true").output().unwrap();
        assert!(!output.status.success(), "{stack:?}");
        // There the reason goes to the kubelet, as the cluster's tests show.
        if stack == (Engine::Containerd, "crun") {
            continue;
        }
        assert_has(
            String::from_utf8_lossy(&output.stderr),
            "/stale/libcuda.so.1 is not the library of this node's",
        );
    }
}
