//! Nodes on which something else hands out GPUs.

use std::fs;
use std::os::unix::net::UnixListener;

use serde_json::json;
use testkit::write;

use super::{Report, node, run_on};

#[test]
fn a_device_plugin_has_the_gpus_that_its_ids_name() {
    let host = node();
    host.sim().partition(1, "3g.40gb").unwrap();
    let devices = crate::devices::as_json(&host);
    let partition = devices["gpus"][1]["partitions"][0]["uuid"].as_str().unwrap();
    let directory = host.path("host/var/lib/kubelet/device-plugins");
    fs::create_dir(&directory).unwrap();
    let _plugin = UnixListener::bind(directory.join("nvidia-gpu.sock")).unwrap();
    let contested = |id: &str| {
        let checkpoint = json!({"Data": {"RegisteredDevices": {"nvidia.com/gpu": [id]}}});
        write(directory.join("kubelet_internal_checkpoint"), checkpoint.to_string());
        let report = Report::of(&host);
        report.fails("device-plugin", "at nvidia-gpu.sock hands it out", "off this node");
        let detail = report.says("device-plugin", "failed", "")["detail"].as_str().unwrap();
        detail.lines().map(|line| line.split(':').next().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        [&format!("{}::3", host.uuid(0)), partition, "nvidia0", "1:0", "mystery"].map(contested),
        ["gpu-0", "gpu-1", "gpu-0", "gpu-1", "gpu-0 gpu-1"]
    );

    host.annotate(json!({"gpu.nvidia.com/exclude": host.uuid(0)}));
    assert_eq!(contested("1"), "gpu-1", "an exclusion does not renumber the device plugin's GPUs");
}

#[test]
fn a_damaged_checkpoint_may_hide_a_device_plugin_s_pods() {
    let host = node();
    write(host.path("host/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"), "{");
    Report::of(&host).passes().says("device-plugin", "unchecked", "checkpoint can't be read");
}

#[test]
fn the_go_driver() {
    let host = node();
    fs::create_dir_all(host.state("")).unwrap();
    let _driver = UnixListener::bind(host.state("dra.sock")).unwrap();
    Report::of(&host).fails("go-driver", "dra.sock", "uninstall it");
}

#[test]
fn the_legacy_runtime_as_cri_o_s_default() {
    let host = node();
    run_on(&host, 2, &["crio"]);
    write(host.path("etc/crio/crio.conf"), "[crio.runtime]\ndefault_runtime = \"crun\"");
    Report::of(&host).passes().says("runtime", "ok", "crio has CDI on");
    write(host.path("etc/crio/crio.conf.d/99-nvidia.toml"), "[crio.runtime]\n  default_runtime = \"nvidia\"");
    Report::of(&host).fails(
        "legacy-runtime",
        "the default runtime of crio is nvidia",
        "set default_runtime back",
    );
}

#[test]
fn the_legacy_runtime_as_an_oci_hook() {
    let host = node();
    let hook = json!({"hook": {"path": "/usr/bin/nvidia-container-runtime-hook"}, "when": {"always": true}});
    write(host.path("host/usr/share/containers/oci/hooks.d/gpu.json"), hook.to_string());
    Report::of(&host).fails(
        "legacy-runtime",
        "hooks.d/gpu.json makes NVIDIA's runtime an OCI hook",
        "remove",
    );
}
