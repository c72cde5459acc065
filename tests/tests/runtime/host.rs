//! What takes root on the node itself.

use std::process::Command;

use e2e::{Container, program, test_root, with_own_mounts};
use gpu_sim::{Hardware, Node};
use serde_json::Value;
use tempfile::TempDir;
use testkit::{assert_has, stdout_of};

/// A directory with a simulated node in `node`.
fn directory_with(hardware: &Hardware) -> (TempDir, Node) {
    let directory = tempfile::tempdir().unwrap();
    let node = Node::create(&directory.path().join("node"), hardware).unwrap();
    (directory, node)
}

fn generate_in(directory: &TempDir) -> Command {
    let mut command = Command::new(program("gpu-dra"));
    command.args(
        "cdi generate --nvidia-driver-root node --proc-root node/proc --sys-root node/sys --volume-root kept"
            .split(' '),
    );
    command.current_dir(directory.path());
    command
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_full_disk_leaves_no_half_volume() {
    let (directory, _) = directory_with(&Hardware::new("l4", 1).unwrap());
    let script = r#"mkdir small; mount -t tmpfs -o size=500k tmpfs small
                    "$1" volume build --driver-root node --output small 2>&1 || echo "left: [$(ls -A small)]"
                    mount -o remount,size=50m small; "$1" volume build --driver-root node --output small"#;
    let output = stdout_of(with_own_mounts(script).arg(program("gpu-dra")).current_dir(directory.path()));
    for expected in ["No space left on device", "left: []", "/small/580.95.05-"] {
        assert_has(&output, expected);
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_missing_nvidia_uvm_is_loaded_with_the_drivers_own_program() {
    let (directory, node) = directory_with(&Hardware::new("l4", 1).unwrap());
    node.update(|state| state.uvm_loaded = false).unwrap();
    assert_has(stdout_of(&mut generate_in(&directory)), "/dev/nvidia-uvm");
    assert!(node.state().unwrap().uvm_loaded);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn missing_nodes_are_made_in_its_own_dev_and_with_char_links_in_the_hosts() {
    let (directory, _) = directory_with(&Hardware { minors: vec![3, 1], ..Hardware::new("l4", 2).unwrap() });
    // The running kernel appears to have the driver, and /dev is a container's, with one stale node.
    let script = r#"sed -i "s/Mode: 438/Mode: 432/; s/GID: 0/GID: 44/" node/proc/driver/nvidia/params
                    mount --bind node/proc/devices /proc/devices; mount --bind node/proc/driver /proc/driver
                    mount -t tmpfs tmpfs /dev; mknod /dev/null c 1 3; mknod /dev/nvidia1 c 194 1; mkdir -p host/dev
                    "$1" cdi generate --container-driver-root node --host-root host --volume-root kept >/dev/null
                    stat -c '%n %t:%T' /dev/nvidia*; cd host/dev/char; stat -Lc '%t:%T %a %g' 195:3 195:254 509:0"#;
    let output = stdout_of(with_own_mounts(script).arg(program("gpu-dra")).current_dir(directory.path()));
    let expected = "/dev/nvidia1 c3:1\n/dev/nvidia3 c3:3\n/dev/nvidiactl c3:ff\nc3:3 660 44\nc3:fe 660 44\n1fd:0 660 44\n";
    assert_eq!(output, expected);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn on_a_labelled_filesystem_the_volume_and_the_hook_get_selinux_labels() {
    let (directory, _) = directory_with(&Hardware::new("l4", 1).unwrap());
    let flags = rustix::fs::XattrFlags::empty();
    rustix::fs::setxattr(directory.path(), "security.selinux", b"system_u:object_r:var_lib_t:s0", flags)
        .unwrap();
    let spec: Value = serde_json::from_str(&stdout_of(&mut generate_in(&directory))).unwrap();

    let label = |path: &str| {
        let mut label = [0; 100];
        let length = rustix::fs::lgetxattr(path, "security.selinux", &mut label).unwrap();
        String::from_utf8_lossy(&label[..length]).into_owned()
    };
    let volume = spec["containerEdits"]["mounts"][0]["hostPath"].as_str().unwrap();
    stdout_of(Command::new("find").arg(volume))
        .lines()
        .for_each(|path| assert_has(label(path), ":container_file_t:"));
    assert_has(label(spec["containerEdits"]["hooks"][0]["path"].as_str().unwrap()), ":bin_t:");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_generated_spec_gives_a_container_one_gpu() {
    let (directory, node) = directory_with(&Hardware::new("a30", 2).unwrap());
    let spec: Value = serde_json::from_str(&stdout_of(&mut generate_in(&directory))).unwrap();
    let (shared, gpu) = (
        &spec["containerEdits"],
        spec["devices"].as_array().unwrap().iter().find(|d| d["name"] == "1").unwrap(),
    );

    let mut container = Container::of(&test_root("base"));
    container.apply(shared);
    container.apply(&gpu["containerEdits"]);
    assert_eq!(
        container.sh("nvidia-smi -L"),
        format!("GPU 0: NVIDIA A30 (UUID: {})", node.state().unwrap().gpus[1].uuid)
    );
    let profile = container.sh("cat /etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf");
    assert_has(profile, r#"["EGLVisibleDGPUDevices", 0x2]"#);
}
