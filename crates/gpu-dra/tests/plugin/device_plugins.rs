//! A device plugin that hands out the same GPUs.

use std::os::unix::net::UnixListener;

use serde_json::json;
use testkit::{Host, write};

use crate::{NOTHING, host_with};

/// One that offers the first GPU, until it is dropped. `pod` has that GPU.
fn device_plugin(host: &Host, pod: &str) -> UnixListener {
    let directory = host.path("host/var/lib/kubelet/device-plugins");
    let entry = json!({"PodUID": pod, "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": [host.uuid(0)]}});
    let data = json!({"RegisteredDevices": {"nvidia.com/gpu": [host.uuid(0)]}, "PodDeviceEntries": [entry]});
    write(directory.join("kubelet_internal_checkpoint"), json!({"Data": data}).to_string());
    UnixListener::bind(directory.join("nvidia-gpu.sock")).unwrap()
}

#[test]
fn its_gpus_are_withheld_until_it_and_its_pods_are_gone() {
    let (host, all) = (host_with("l4", 2), ["gpu-0", "gpu-1"]);
    let _running = host.start(&[]);
    host.wait_for_devices(&all);

    let pod = host.start_process();
    let rival = device_plugin(&host, &pod.uid);
    host.wait_for_devices(&["gpu-1"]);
    host.wait_for_event("gpu-0 is not offered: the device plugin at nvidia-gpu.sock hands it out");
    drop(rival);
    host.wait_for_event(&format!("gpu-0 is not offered: the pod with UID {}", pod.uid));
    host.wait_for_devices(&["gpu-1"]);
    drop(pod);
    host.wait_for_devices(&all);
}

#[test]
fn one_that_runs_from_the_start_is_heeded_in_the_first_slice_unless_it_is_ignored() {
    for (flags, offered) in [(&[][..], 1), (&["--ignore-device-plugins"], 2)] {
        let host = host_with("l4", 2);
        let (_rival, _running) = (device_plugin(&host, "ended"), host.start(flags));
        let devices = testkit::wait_for("a slice", || host.devices(), Option::is_some).unwrap();
        assert_eq!(
            (devices.len(), &host.api.slices()[0]["spec"]["pool"]["generation"]),
            (offered, &json!(1))
        );
    }
}

#[test]
fn its_gpus_are_not_repartitioned_under_it() {
    let host = host_with("h100", 1);
    let rival = device_plugin(&host, "ended");
    let _running = host.start(&["--mig-layout-mode=apply", "--mig-settle-time=1", "--mig-layout=7g.80gb"]);
    host.wait_for_event("not yet repartitioned: the device plugin at nvidia-gpu.sock hands it out");
    assert_eq!(host.sim().partitions(0).unwrap(), NOTHING);
    drop(rival);
    host.wait_for_devices(&["gpu-0-mig-7g80gb-0-0"]);
}
