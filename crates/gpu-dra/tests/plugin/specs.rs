use std::fs;

use serde_json::Value;
use testkit::{Host, names_in, wait_for, wait_until};

use crate::{each, host_with};

fn edits_with(host: &Host, flags: &[&str]) -> Value {
    let (_plugin, kubelet) = host.start(flags);
    host.edits(&kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap()).unwrap()
}

fn host_path_of_gpu(edits: &Value) -> &str {
    let node =
        edits["deviceNodes"].as_array().unwrap().iter().find(|node| node["path"] == "/dev/nvidia0").unwrap();
    node["hostPath"].as_str().unwrap_or("/dev/nvidia0")
}

#[test]
fn host_paths_are_the_hosts_for_each_driver_root_and_dev_root() {
    let host = host_with("h100", 1);
    let operator = "--nvidia-driver-root=/run/nvidia/driver/";
    for (flags, expected) in [
        (&[][..], "/dev/nvidia0"),
        (&[operator], "/run/nvidia/driver/dev/nvidia0"),
        (&[operator, "--nvidia-dev-root=/"], "/dev/nvidia0"),
        (&["--nvidia-dev-root=/elsewhere"], "/elsewhere/dev/nvidia0"),
    ] {
        let edits = edits_with(&host, flags);
        assert_eq!(host_path_of_gpu(&edits), expected, "{flags:?}");
        // The plugin's own paths are not the driver's, so the driver root must not change them.
        assert_eq!(each(&edits["hooks"], "path"), [host.state("gpu-dra-setup-hook").to_str().unwrap()]);
        assert!(std::path::Path::new(each(&edits["mounts"], "hostPath")[0]).join("bin/nvidia-smi").is_file());
    }

    fs::remove_dir_all(host.path("root/dev")).unwrap();
    assert_eq!(
        host_path_of_gpu(&edits_with(&host, &["--nvidia-driver-root=/home/kubernetes/bin/nvidia"])),
        "/dev/nvidia0"
    );
}

#[test]
fn the_hook_has_a_timeout_and_its_own_environment_and_old_runtimes_can_read_the_specs() {
    let host = host_with("h100", 1);
    let hook = &edits_with(&host, &["--nvidia-driver-root=/run/nvidia/driver"])["hooks"][0];
    assert!(hook["timeout"].is_u64() && hook["env"][0].is_string());
    assert!(
        host.specs()
            .iter()
            .all(|spec| matches!(spec["cdiVersion"].as_str(), Some("0.3.0" | "0.4.0" | "0.5.0")))
    );
}

#[test]
fn a_host_socket_is_mounted_only_when_asked_for_and_there() {
    let host = host_with("h100", 1);
    testkit::write(host.path("root/run/nvidia-persistenced/socket"), "");
    assert_eq!(each(&edits_with(&host, &[])["mounts"], "containerPath"), ["/.gpu-dra/driver"]);

    let (_plugin, kubelet) =
        host.start(&["--host-sockets=persistenced,fabricmanager", "--nvidia-driver-root=/driver"]);
    let devices = kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    let mounts = || host.edits(&devices).unwrap()["mounts"].clone();
    assert_eq!(mounts()[0]["hostPath"], "/driver/run/nvidia-persistenced/socket");
    assert_eq!(
        each(&mounts(), "containerPath"),
        ["/.gpu-dra/host/var/run/nvidia-persistenced/socket", "/.gpu-dra/driver"]
    );

    fs::remove_file(host.path("root/run/nvidia-persistenced/socket")).unwrap();
    wait_for("the mount to go", mounts, |mounts| each(mounts, "containerPath") == ["/.gpu-dra/driver"]);
}

#[test]
fn an_emptied_cdi_directory_is_filled_again() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let devices = kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    let edits = host.edits(&devices);
    fs::rename(host.path("cdi"), host.path("gone")).unwrap();
    wait_until("the specs", || host.edits(&devices) == edits);
}

#[test]
fn switching_the_format_converts_every_spec() {
    let host = host_with("h100", 1);
    edits_with(&host, &[]);
    let _running = host.start(&["--cdi-format=yaml"]);
    let expected = ["k8s.gpu.nvidia.com-claim_uid-a.yaml", "k8s.gpu.nvidia.com-device_base.yaml"];
    let specs =
        || names_in(host.path("cdi")).into_iter().filter(|name| !name.ends_with(".tmp")).collect::<Vec<_>>();
    wait_for("YAML specs only", specs, |names| *names == expected);
}

#[test]
fn a_gpu_that_vanishes_stays_in_the_base_spec_only_if_it_is_held() {
    let host = host_with("h100", 3);
    let (plugin, kubelet) = host.start(&[]);
    let held = kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap();
    drop(plugin);
    [1, 2].into_iter().for_each(|gpu| host.sim().lose(gpu).unwrap());
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);

    assert!(host.edits(&held).is_some());
    assert!(!host.specs().iter().any(|spec| spec.to_string().contains(&host.uuid(2))));
}

#[test]
fn the_nodes_of_gdrcopy_and_gpudirect_storage_come_only_when_asked_for_and_loaded() {
    let host = host_with("h100", 1);
    let extra = |edits: &Value| {
        let paths = each(&edits["deviceNodes"], "path");
        (
            paths.contains(&"/dev/gdrdrv"),
            paths.iter().filter(|path| path.starts_with("/dev/nvidia-fs")).count(),
        )
    };
    host.sim().update(|state| state.extra_modules = vec!["gdrdrv".into()]).unwrap();
    testkit::write(host.path("root/etc/cufile.json"), "{}");
    assert_eq!(extra(&edits_with(&host, &[])), (false, 0));

    let (plugin, kubelet) = host.start(&["--extra-device-nodes=gdrcopy,GDS"]);
    let devices = kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    assert_eq!(extra(&host.edits(&devices).unwrap()), (true, 0));
    plugin.wait_for_log("the kernel module nvidia-fs is not loaded");
    host.sim().update(|state| state.extra_modules.push("nvidia-fs".into())).unwrap();
    let edits = wait_for("the nodes", || host.edits(&devices).unwrap(), |edits| extra(edits) == (true, 16));
    assert!(each(&edits["mounts"], "containerPath").contains(&"/.gpu-dra/host/etc/cufile.json"));
}

#[test]
fn a_plugin_that_finds_claims_installs_its_hook_even_without_a_driver() {
    let host = host_with("h100", 1);
    edits_with(&host, &[]);
    fs::remove_file(host.state("gpu-dra-setup-hook")).unwrap();
    host.annotate(serde_json::json!({"gpu.nvidia.com/maintenance": "true"}));
    let _running = host.start(&[]);
    assert!(host.state("gpu-dra-setup-hook").is_file());
}
