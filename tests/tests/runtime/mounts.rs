//! A pod's own mounts, at the paths that the driver uses.

use std::path::PathBuf;

use e2e::Container;
use hook::{Mps, Setup};
use serde_json::json;
use testkit::{assert_has, names_in, write};

use crate::{HOSTS_CUDA, assert_nvidia_smi_finds_nvml, on_each_runtime};

#[test]
#[ignore = "needs root: run hack/test"]
fn a_mount_at_above_or_below_the_volumes_place_is_visible_and_the_driver_loads() {
    for place in ["/usr/local/nvidia", "/usr/local", "/usr/local/nvidia/lib64", "/usr/local/nvidia/own/deep"]
    {
        for mut container in on_each_runtime() {
            let volume = container.add_volume(place);
            write(volume.join("libnccl.so.2"), "the pod's");
            container.push("/process/env", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64".into());
            assert_eq!(container.sh(&format!("cat {place}/*")), "the pod's", "{place}");
            assert_has(container.sh("dlopen libcuda.so.1"), HOSTS_CUDA);
            assert_nvidia_smi_finds_nvml(&mut container);
            assert_eq!(names_in(volume), ["libnccl.so.2"]);
            if place.starts_with("/usr/local/nvidia/") {
                container.sh("test -x /usr/local/nvidia/bin/nvidia-smi");
            }
        }
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_host_socket_yields_to_the_pods_mount_of_its_directory() {
    const SOCKET: &str = "/var/run/nvidia-persistenced/socket";
    for mut container in on_each_runtime() {
        let hosts = container.rootfs().with_file_name("socket");
        write(&hosts, "the host's");
        container.mount(&hosts, &Setup::staged_file(SOCKET), "rw");
        ["--bind", SOCKET]
            .into_iter()
            .for_each(|word| container.push("/hooks/createRuntime/0/args", word.into()));
        assert_eq!(container.sh(&format!("cat {SOCKET}")), "the host's");
        write(container.add_volume("/var/run/nvidia-persistenced").join("socket"), "the pod's");
        assert_eq!(container.sh(&format!("cat {SOCKET}")), "the pod's");
    }
}

/// Gives the container the engine's `/dev/shm` and a daemon. Returns the daemon's pipes and shared memory.
fn add_mps(container: &mut Container, daemon: &str) -> [PathBuf; 2] {
    container.push("/mounts", json!({"destination": "/dev/shm", "type": "tmpfs", "source": "shm"}));
    container.add_hook(Mps.to_arguments());
    Mps::staged(daemon).map(|place| container.add_volume(&place))
}

#[test]
#[ignore = "needs root: run hack/test"]
fn under_mps_the_pods_mounts_above_and_below_the_daemons_paths_stay() {
    for mut container in on_each_runtime() {
        let [pipe, shm] = add_mps(&mut container, "a");
        let [tmp, below] = ["/tmp", "/dev/shm/own"].map(|place| container.add_volume(place));
        for (directory, text) in [(pipe, "pipe "), (shm, "shm "), (tmp, "tmp "), (below, "below")] {
            write(directory.join("file"), text);
        }
        let seen = container.sh("cat /tmp/nvidia-mps/file /dev/shm/file /tmp/file /dev/shm/own/file");
        assert_eq!(seen, "pipe shm tmp below");
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_mount_that_would_break_mps_fails_the_start_with_the_reason() {
    for place in ["/dev/shm", "/tmp/nvidia-mps"] {
        for mut container in on_each_runtime() {
            add_mps(&mut container, "a");
            container.add_volume(place);
            let reason = format!("it needs {place} for its daemon, but the pod mounts a volume there");
            assert_has(container.refusal(), reason);
        }
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn two_daemons_in_one_container_fail_the_start() {
    let [mut container, _] = on_each_runtime();
    ["a", "b"].into_iter().for_each(|daemon| drop(add_mps(&mut container, daemon)));
    assert_has(container.refusal(), "its claims have 2 daemons");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_program_that_the_pod_mounts_stays_the_one_that_runs() {
    let [mut container, _] = on_each_runtime();
    container.config["process"]["env"] = json!(["PATH=/usr/local/bin:/usr/bin"]);
    let own = container.rootfs().with_file_name("own");
    write(&own, "");
    container.mount(&own, "/usr/bin/nvidia-smi", "ro");
    assert_eq!(container.sh("test ! -e /usr/local/bin/nvidia-smi; stat -c %s /usr/bin/nvidia-smi"), "0");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_directory_of_the_host_is_read_only_in_a_user_namespace_or_outside_one() {
    for in_user_namespace in [false, true] {
        for mut container in on_each_runtime() {
            let hosts = container.rootfs().with_file_name("udev");
            write(hosts.join("data"), "the host's");
            container.mount(&hosts, &Setup::staged_file("/run/udev"), "ro");
            ["--bind", "/run/udev"]
                .into_iter()
                .for_each(|word| container.push("/hooks/createRuntime/0/args", word.into()));
            if in_user_namespace {
                container.add_user_namespace();
            }
            assert_has(
                container.sh("cat /run/udev/data; touch /run/udev/a 2>&1 || true"),
                "the host'stouch: /run/udev/a: Read-only",
            );
        }
    }
}
