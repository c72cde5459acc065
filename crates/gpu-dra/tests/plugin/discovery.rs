use std::fs;

use gpu_sim::{Effect, Hardware};
use serde_json::json;
use testkit::{Host, assert_has, wait_for};

use crate::{PROGRAM, each, host_with};

#[test]
fn a_gpu_has_the_go_drivers_name_attributes_and_capacity() {
    let host = Host::bare(PROGRAM);
    host.install(&Hardware { minors: vec![5, 2], ..Hardware::new("h100", 2).unwrap() });
    let _running = host.start(&[]);

    let devices = host.wait_for_devices(&["gpu-2", "gpu-5"]);
    let expected = json!({
        "name": "gpu-5",
        "attributes": {
            "type": {"string": "gpu"},
            "uuid": {"string": host.uuid(0)},
            "productName": {"string": "NVIDIA H100 80GB HBM3"},
            "brand": {"string": "Nvidia"},
            "architecture": {"string": "Hopper"},
            "addressingMode": {"string": "HMM"},
            "cudaComputeCapability": {"version": "9.0.0"},
            "driverVersion": {"version": "580.95.5"},
            "cudaDriverVersion": {"version": "13.0.0"},
            "nvlinkGroup": {"string": devices[0]["attributes"]["nvlinkGroup"]["string"].as_str().unwrap()},
            "resource.kubernetes.io/pciBusID": {"string": "0000:1a:00.0"},
            "resource.kubernetes.io/pcieRoot": {"string": "pci0000:18"},
            "resource.kubernetes.io/numaNode": {"int": 0},
        },
        "capacity": {"memory": {"value": "81559Mi"}},
    });
    assert_eq!(devices[1], expected);
}

#[test]
fn an_unsupported_query_costs_only_its_attribute() {
    let host = host_with("h100", 2);
    let devices = || -> serde_json::Value {
        let all: serde_json::Value =
            serde_json::from_str(&testkit::stdout_of(host.command().args(["devices", "-o", "json"])))
                .unwrap();
        serde_json::json!({"devices": all["devices"], "problems": all["problems"]})
    };
    let whole = devices();
    for (call, attribute) in [
        ("nvmlDeviceGetName", "productName"),
        ("nvmlDeviceGetBrand", "brand"),
        ("nvmlDeviceGetArchitecture", "architecture"),
        ("nvmlDeviceGetCudaComputeCapability", "cudaComputeCapability"),
        ("nvmlDeviceGetAddressingMode", "addressingMode"),
        ("nvmlDeviceGetMemoryInfo", "capacity"),
        // When these calls fail, /proc still has the answer.
        ("nvmlDeviceGetUUID", ""),
        ("nvmlDeviceGetMinorNumber", ""),
        ("nvmlDeviceGetPciInfo_v3", ""),
        ("nvmlDeviceGetMigMode", ""),
    ] {
        host.sim().fail(call, Effect::NotSupported, Some(1)).unwrap();
        let mut expected = whole.clone();
        expected["devices"][1].as_object_mut().unwrap().remove(attribute);
        expected["devices"][1]["attributes"].as_object_mut().unwrap().remove(attribute);
        assert_eq!(devices(), expected, "{call}");
        host.sim().repair().unwrap();
    }
}

#[test]
fn what_sysfs_does_not_know_is_left_out() {
    let host = host_with("l4", 2);
    fs::write(host.path("root/sys/bus/pci/devices/0000:1a:00.0/numa_node"), "-1\n").unwrap();
    fs::remove_file(host.path("root/sys/bus/pci/devices/0000:1b:00.0")).unwrap();
    let _running = host.start(&[]);

    let devices = host.wait_for_devices(&["gpu-0", "gpu-1"]);
    let has =
        |gpu: usize, name| devices[gpu]["attributes"].get(format!("resource.kubernetes.io/{name}")).is_some();
    assert_eq!(
        [has(0, "numaNode"), has(0, "pcieRoot"), has(1, "pcieRoot"), has(1, "pciBusID")],
        [false, true, false, true]
    );
}

#[test]
fn with_no_driver_it_says_what_it_tried_and_publishes_when_one_appears() {
    let host = Host::bare(PROGRAM);
    fs::create_dir_all(host.path("root/lib64")).unwrap();
    let (plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&[]);
    let log = plugin.wait_for_log("no NVIDIA driver under");
    for tried in
        ["/etc/ld.so.cache: does not exist", "/lib64: has no libnvidia-ml.so", "--nvidia-driver-root"]
    {
        assert_has(&log, tried);
    }
    let claim = host.claim("early", &["gpu-0"]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "no NVIDIA driver under");
    kubelet.unprepare(&claim).unwrap();

    host.install(&Hardware::new("a100", 1).unwrap());
    host.wait_for_devices(&["gpu-0"]);
    kubelet.prepare(&claim).unwrap();
}

#[test]
fn it_follows_a_module_that_loads_late_and_gpus_that_bind_later() {
    let host = host_with("h100", 2);
    let complete = host.sim().state().unwrap();
    host.sim().update(|state| (state.loaded, state.gpus) = (None, Vec::new())).unwrap();
    let (plugin, _) = host.start(&[]);
    plugin.wait_for_log("driver not loaded");

    host.sim().update(|state| state.loaded.clone_from(&complete.loaded)).unwrap();
    plugin.wait_for_log("NVML shows no usable GPU");
    host.sim().update(|state| *state = complete).unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
}

#[test]
fn a_lost_hung_or_failing_gpu_costs_no_other_and_comes_back() {
    let host = host_with("h100", 4);
    host.sim().lose(0).unwrap();
    host.sim().fail("nvmlDeviceGetName", Effect::Hang, Some(1)).unwrap();
    host.sim().fail("nvmlDeviceGetMigMode", Effect::Unknown, Some(2)).unwrap();
    let (plugin, kubelet) = host.start(&["--nvml-timeout=2"]);

    host.wait_for_devices(&["gpu-3"]);
    kubelet.prepare(&host.claim("healthy", &["gpu-3"])).unwrap();
    for cause in [
        "GPU 0 is left out",
        "GPU 1 is left out: no answer within 2s",
        "GPU 2 is left out: nvmlDeviceGetMigMode",
    ] {
        plugin.wait_for_log(cause);
    }
    host.sim().repair().unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1", "gpu-2", "gpu-3"]);
}

#[test]
fn a_hung_initialisation_stops_neither_registration_nor_unprepare() {
    let host = host_with("h100", 1);
    host.sim().fail("nvmlInit_v2", Effect::Hang, None).unwrap();
    let (plugin, kubelet) = host.start(&["--nvml-timeout=1"]);
    kubelet.unprepare(&host.claim("any", &["gpu-0"])).unwrap();
    plugin.wait_for_log("no answer within 6s");
    host.sim().repair().unwrap();
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn with_health_checks_off_no_process_has_nvml_loaded_at_rest() {
    let host = host_with("h100", 1);
    let (plugin, _) = host.start(&["--feature-gates=NVMLDeviceHealthCheck=false"]);
    host.wait_for_devices(&["gpu-0"]);

    let volumes = host.state("volumes");
    let has_it = |id: &String| {
        fs::read_to_string(format!("/proc/{id}/maps")).is_ok_and(|m| m.contains(volumes.to_str().unwrap()))
    };
    assert!(fs::read_to_string(format!("/proc/{}/maps", plugin.id())).is_ok());
    wait_for("the worker's end", || testkit::names_in("/proc").into_iter().find(has_it), Option::is_none);
}

#[test]
fn the_node_needs_no_device_nodes_of_its_own() {
    let host = host_with("h100", 1);
    fs::remove_dir_all(host.path("root/dev")).unwrap();
    let (_plugin, kubelet) = host.start(&[]);

    let edits = host.edits(&kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap()).unwrap();
    let nodes = &edits["deviceNodes"];
    assert!(each(nodes, "path").contains(&"/dev/nvidia0"));
    // Given a type and a major number, a runtime creates the device node without reading the host's.
    assert!(
        nodes.as_array().unwrap().iter().all(|node| node["type"] == "c" && node["major"].as_i64() > Some(0))
    );
}

#[test]
fn a_proc_file_that_blocks_costs_only_its_gpu() {
    let host = host_with("h100", 2);
    host.sim().fail("nvmlDeviceGetUUID", Effect::Unknown, Some(0)).unwrap();
    let information = host.path("root/proc/driver/nvidia/gpus/0000:1a:00.0/information");
    fs::remove_file(&information).unwrap();
    testkit::stdout_of(std::process::Command::new("mkfifo").arg(information));
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-1"]);
}

#[test]
fn an_unsupported_host_is_named_with_no_advice_about_drivers() {
    let host = Host::bare(crate::PROGRAM);
    testkit::write(host.path("root/etc/nv_tegra_release"), "# R36 (release)");
    let log = host.start(&[]).0.wait_for_log("this host is a Jetson");
    let doctor = String::from_utf8(host.command().arg("doctor").output().unwrap().stdout).unwrap();
    testkit::assert_has(&doctor, "this host is a Jetson");
    assert!(![log, doctor].concat().contains("driver-root"));
}
