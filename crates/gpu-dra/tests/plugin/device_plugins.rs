//! A device plugin that hands out the same GPUs.

use std::os::unix::net::UnixListener;

use serde_json::json;
use testkit::{Host, assert_has, write};

use crate::{NOTHING, host_with};

/// Starts a device plugin that advertises the first GPU until it is dropped. `pod` has that GPU.
pub fn device_plugin(host: &Host, pod: &str) -> UnixListener {
    let directory = host.path("host/var/lib/kubelet/device-plugins");
    let entry = json!({"PodUID": pod, "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": [host.uuid(0)]}});
    let data = json!({"RegisteredDevices": {"nvidia.com/gpu": [host.uuid(0)]}, "PodDeviceEntries": [entry]});
    write(directory.join("kubelet_internal_checkpoint"), json!({"Data": data}).to_string());
    UnixListener::bind(directory.join("nvidia-gpu.sock")).unwrap()
}

/// Forgets the device plugin, as the kubelet does five minutes after a plugin has gone.
fn forget_device_plugin(host: &Host) {
    let checkpoint = host.path("host/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint");
    write(checkpoint, json!({"Data": {"RegisteredDevices": {}}}).to_string());
}

fn bar_device_plugin(host: &Host) {
    host.label(json!({"nvidia.com/gpu.deploy.device-plugin": "false"}));
}

#[test]
fn one_that_restarts_keeps_its_gpus_also_through_a_reboot_until_its_pod_and_its_resource_are_gone() {
    let (host, flags) = (host_with("l4", 2), ["--device-plugin-grace-time=1"]);
    let other_plugin = device_plugin(&host, "ended");
    let (plugin, kubelet) = host.start(&flags);
    host.wait_for_devices(&["gpu-1"]);
    drop(other_plugin);
    host.wait_for_event("gpu-0 is not published: a device plugin had it, and may only be restarting");
    let claim = host.claim("a", &["gpu-0"]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "gpu-0 can't be used now: a device plugin had it");

    drop(plugin);
    host.sim().reboot().unwrap();
    host.api.wipe_slices();
    forget_device_plugin(&host);
    let pod = host.path("host/var/log/pods/gpus_nvdp-nvidia-device-plugin-x7k2p_1234");
    std::fs::create_dir_all(&pod).unwrap();
    let (_plugin, kubelet) = host.start(&flags);
    host.wait_for_event("the device plugin's pod gpus/nvdp-nvidia-device-plugin-x7k2p is on this node");
    host.wait_for_devices(&["gpu-1"]);
    assert!(kubelet.prepare(&claim).is_err());

    std::fs::remove_dir(pod).unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    kubelet.prepare(&claim).unwrap();
}

#[test]
fn one_that_has_yet_to_start_counts_by_its_pod_but_a_tenants_pod_does_not() {
    let host = host_with("l4", 1);
    let pods = host.path("host/var/log/pods");
    for pod in ["tenant_nvidia-device-plugin-a_1", "gpu-operator_nvidia-device-plugin-validator-a_2"] {
        std::fs::create_dir_all(pods.join(pod)).unwrap();
    }
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    // Without the GPU Operator, the label stops nothing.
    bar_device_plugin(&host);
    let pod = pods.join("gpu-operator_nvidia-device-plugin-daemonset-a_3");
    std::fs::create_dir(&pod).unwrap();
    host.wait_for_devices(&[]);
    std::fs::remove_dir(pod).unwrap();
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn a_resource_whose_socket_is_away_keeps_its_gpus_beside_one_that_is_live() {
    let host = host_with("l4", 3);
    let _live = device_plugin(&host, "ended");
    let register = |resources| {
        let checkpoint = host.path("host/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint");
        write(checkpoint, json!({"Data": {"RegisteredDevices": resources}}).to_string());
    };
    register(json!({"nvidia.com/gpu": [host.uuid(0)], "nvidia.com/gpu.shared": [host.uuid(1)]}));
    let _running = host.start(&["--device-plugin-grace-time=1"]);
    host.wait_for_event("gpu-1 is not published: a device plugin had it");
    host.wait_for_devices(&["gpu-2"]);
    register(json!({"nvidia.com/gpu": [host.uuid(0)]}));
    host.wait_for_devices(&["gpu-1", "gpu-2"]);
}

#[test]
fn one_that_was_seen_is_not_gone_while_the_kubelets_files_cannot_be_read() {
    for (file, cause) in [
        ("host/var/log/pods", "/var/log/pods can't be listed"),
        (
            "host/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint",
            "the kubelet's checkpoint can't be read",
        ),
    ] {
        let host = host_with("l4", 2);
        let (other_plugin, _running) = (device_plugin(&host, "ended"), host.start(&[]));
        host.wait_for_devices(&["gpu-1"]);
        write(host.path(file), "damaged");
        bar_device_plugin(&host);
        drop(other_plugin);
        host.wait_for_event(&format!("gpu-0 is not published: a device plugin may have it, since {cause}"));
    }
}

#[test]
fn a_directory_that_cannot_be_listed_may_have_one() {
    let host = host_with("l4", 1);
    let directory = host.path("host/var/lib/kubelet/device-plugins");
    write(&directory, "no directory");
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_event("gpu-0 is not published: a device plugin may have it");
    host.wait_for_devices(&[]);
    assert_has(kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap_err(), "can't be listed");
    std::fs::remove_file(directory).unwrap();
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn its_gpus_are_withheld_until_it_and_its_pods_are_gone() {
    let (host, all) = (host_with("l4", 2), ["gpu-0", "gpu-1"]);
    let _running = host.start(&[]);
    host.wait_for_devices(&all);

    let pod = host.start_process();
    let other_plugin = device_plugin(&host, &pod.uid);
    host.wait_for_devices(&["gpu-1"]);
    host.wait_for_event("gpu-0 is not published: the device plugin at nvidia-gpu.sock hands it out");
    drop(other_plugin);
    bar_device_plugin(&host);
    host.wait_for_event(&format!("gpu-0 is not published: the pod with UID {}", pod.uid));
    host.wait_for_devices(&["gpu-1"]);
    drop(pod);
    host.wait_for_devices(&all);
}

#[test]
fn one_that_runs_from_the_start_is_heeded_in_the_first_slice_unless_it_is_ignored() {
    for (flags, published_count) in [(&[][..], 1), (&["--ignore-device-plugins"], 2)] {
        let host = host_with("l4", 2);
        let (_other_plugin, _running) = (device_plugin(&host, "ended"), host.start(flags));
        let devices = testkit::wait_for("a slice", || host.devices(), Option::is_some).unwrap();
        assert_eq!(
            (devices.len(), &host.api.slices()[0]["spec"]["pool"]["generation"]),
            (published_count, &json!(1))
        );
    }
}

#[test]
fn its_gpus_are_not_repartitioned_under_it() {
    let host = host_with("h100", 1);
    let other_plugin = device_plugin(&host, "ended");
    let _running = host.start(&["--mig-layout-mode=apply", "--mig-settle-time=1", "--mig-layout=7g.80gb"]);
    host.wait_for_event("not yet repartitioned: the device plugin at nvidia-gpu.sock hands it out");
    assert_eq!(host.sim().partitions(0).unwrap(), NOTHING);
    drop(other_plugin);
    bar_device_plugin(&host);
    host.wait_for_devices(&["gpu-0-mig-7g80gb-0-0"]);
}
