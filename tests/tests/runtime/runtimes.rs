//! What differs between runc and crun.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use e2e::Runtime;
use testkit::{assert_has, write};

use crate::{HOSTS_CUDA, assert_nvidia_smi_finds_nvml, on_each_runtime};

#[test]
#[ignore = "needs root: run hack/test"]
fn a_read_only_root_gets_the_driver_in_a_user_namespace_or_outside_one() {
    for in_user_namespace in [false, true] {
        for mut container in on_each_runtime() {
            container.config["root"]["readonly"] = true.into();
            if in_user_namespace {
                container.add_user_namespace();
            }
            assert_nvidia_smi_finds_nvml(&mut container);
            let seen = container.sh("dlopen libcuda.so.1; ldconfig -p; cat /etc/ld.so.conf.d/00*");
            assert_has(&seen, HOSTS_CUDA);
            assert_has(&seen, "=> /usr/local/nvidia/lib64/libcuda.so.1");
            assert!(!seen.contains("warning"), "{seen}");
            let writes = "touch /a /usr/local/nvidia/a /.gpu-dra/driver/a 2>&1 | grep -c Read-only";
            assert_eq!(container.sh(writes), "3", "{:?}", container.runtime);
        }
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_bundle_that_is_closed_to_the_containers_root_is_no_obstacle() {
    for mut container in on_each_runtime() {
        container.add_user_namespace();
        let mut command = container.command(&["dlopen", "libcuda.so.1"]);
        let config = container.rootfs().with_file_name("config.json");
        fs::set_permissions(config, fs::Permissions::from_mode(0o600)).unwrap();
        assert_has(testkit::stdout_of(&mut command), HOSTS_CUDA);
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn under_crun_the_hook_does_without_a_configuration_that_it_cannot_read() {
    let [_, mut container] = on_each_runtime();
    let config = container.rootfs().with_file_name("config.json");
    let take_away = serde_json::json!({"path": "/bin/rm", "args": ["rm", config]});
    container.config["hooks"]["createRuntime"].as_array_mut().unwrap().insert(0, take_away);
    let seen = container.sh("dlopen libcuda.so.1; cat /etc/ld.so.conf.d/00*");
    assert_has(&seen, HOSTS_CUDA);
    assert_has(&seen, "warning: cannot read");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_root_that_cannot_be_written_at_all_fails_the_start_with_the_reason() {
    for mut container in on_each_runtime() {
        fs::create_dir_all(container.rootfs().join(".gpu-dra/driver")).unwrap();
        fs::create_dir_all(container.rootfs().join("proc")).unwrap();
        fs::create_dir_all(container.rootfs().join("dev")).unwrap();
        let log = container.rootfs().with_file_name("pods").join("uid/containers/main/1a2b");
        write(&log, "");
        container.mount(&log, "/dev/termination-log", "rw");
        container.before_runtime =
            "mkdir -p empty; mount -t overlay -o lowerdir=rootfs:empty overlay rootfs".into();

        let reason = "Add /.gpu-dra/driver/lib64 to LD_LIBRARY_PATH";
        assert_has(container.refusal(), reason);
        assert_eq!(fs::read_to_string(log).unwrap().contains(reason), container.runtime == Runtime::Crun);

        container.push("/process/env", "LD_LIBRARY_PATH=/.gpu-dra/driver/lib64".into());
        assert_has(container.sh("dlopen libcuda.so.1"), HOSTS_CUDA);
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_spec_that_mounts_the_volume_in_its_place_works_too() {
    let (volume, mut container) = (crate::real_volume(550), e2e::Container::of(&e2e::test_root("base")));
    container.mount(&volume, "/usr/local/nvidia", "ro");
    container
        .add_hook(["gpu-dra-hook", "setup", "--volume", volume.to_str().unwrap()].map(String::from).into());
    container.config["hooks"] =
        serde_json::json!({"createContainer": container.config["hooks"]["createRuntime"]});
    assert_nvidia_smi_finds_nvml(&mut container);
}
