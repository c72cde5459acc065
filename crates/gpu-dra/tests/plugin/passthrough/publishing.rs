use gpu_sim::Iommu;
use serde_json::json;
use testkit::{assert_has, wait_for};

use super::{VFIO, drivers, host_with_iommu, named, paths, wait_for_names, wait_for_the_release};
use crate::{METRICS, host_with};

#[test]
fn a_vfio_device_has_the_go_drivers_attributes_and_consumes_all_of_its_gpu() {
    for gates in ["", ",DynamicMIG=true"] {
        let host = host_with_iommu("h100", 1);
        let _running = host.start(&[&format!("{VFIO}{gates}"), "--consumable-shares=4"]);
        let devices = wait_for("devices", || host.devices().unwrap_or_default(), |all| !all.is_empty());
        let (whole, vfio) = (named(&devices, "gpu-0"), named(&devices, "gpu-vfio-0"));
        let expected = json!({
            "type": {"string": "vfio"},
            "uuid": {"string": "60c9758f-fef6-58aa-8031-3a610e471c39"},
            "productName": {"string": "GH100 [H100 SXM5 80GB]"},
            "vendorID": {"string": "0x10de"},
            "deviceID": {"string": "0x2330"},
            "iommuFDEnabled": {"bool": true},
            "resource.kubernetes.io/pciBusID": {"string": "0000:1a:00.0"},
            "resource.kubernetes.io/pcieRoot": {"string": "pci0000:18"},
            "resource.kubernetes.io/numaNode": {"int": 0},
        });
        assert_eq!(vfio["attributes"], expected);
        assert_eq!(vfio["capacity"], json!({"addressableMemory": {"value": "128Gi"}}));
        assert!(vfio["consumesCounters"].is_array() && vfio["allowMultipleAllocations"].is_null());
        assert_eq!(vfio["consumesCounters"], whole["consumesCounters"]);
    }
}

#[test]
fn without_counters_each_form_withdraws_the_other_and_prepare_refuses_it() {
    let host = host_with_iommu("l4", 1);
    host.api
        .admit_with(|slice| drop(slice["spec"].as_object_mut().map(|spec| spec.remove("sharedCounters"))));
    let (_plugin, kubelet) = host.start(&[VFIO]);
    wait_for_names(&host, "gpu-0 gpu-vfio-0");
    let (whole, vfio) = (host.claim("whole", &["gpu-0"]), host.claim("vfio", &["gpu-vfio-0"]));

    kubelet.prepare(&whole).unwrap();
    assert_has(kubelet.prepare(&vfio).unwrap_err(), "held by claim default/whole");
    wait_for_names(&host, "gpu-0");
    kubelet.unprepare(&whole).unwrap();
    wait_for_names(&host, "gpu-0 gpu-vfio-0");

    kubelet.prepare(&vfio).unwrap();
    wait_for_names(&host, "gpu-vfio-0");
    kubelet.prepare(&whole).unwrap_err();
    assert_eq!(drivers(&host, 0), "vfio-pci[vfio-pci]");
    kubelet.unprepare(&vfio).unwrap();
    wait_for_names(&host, "gpu-0 gpu-vfio-0");
    assert_has(kubelet.prepare(&host.claim("both", &["gpu-0", "gpu-vfio-0"])).unwrap_err(), "the same GPU");
}

#[test]
fn a_gpu_that_cannot_be_isolated_is_not_published_for_vfio_and_the_event_says_why() {
    let host = host_with_iommu("h100", 6);
    let sim = host.sim();
    [0, 1].iter().for_each(|gpu| sim.update_gpu(*gpu, |gpu| gpu.pci.group = Some(7)).unwrap());
    sim.update_gpu(2, |gpu| gpu.pci.virtual_functions = 2).unwrap();
    sim.partition(3, "7g.80gb").unwrap();
    host.annotate(json!({"gpu.nvidia.com/exclude": host.uuid(4)}));
    let (_plugin, kubelet) = host.start(&[VFIO]);
    wait_for_names(&host, "gpu-0 gpu-1 gpu-2 gpu-3-mig-7g80gb-0-0 gpu-5 gpu-vfio-5");
    host.wait_for_event(
        "gpu-vfio-0 (0000:1a:00.0) is not published: its IOMMU group 7 also has 0000:1b:00.0",
    );
    let refusals = [
        "also has 0000:1b:00.0",
        "also has 0000:1a:00.0",
        "sriov_numvfs",
        "has partitioned it",
        "no such GPU",
    ];
    for (gpu, refusal) in refusals.iter().enumerate() {
        let claim = host.claim(&format!("c{gpu}"), &[&format!("gpu-vfio-{gpu}")]);
        assert_has(kubelet.prepare(&claim).unwrap_err(), refusal);
        kubelet.unprepare(&claim).unwrap();
    }
    assert_has(
        kubelet.prepare(&crate::admin_claim(&host, "admin", "gpu-vfio-5")).unwrap_err(),
        "adminAccess",
    );
    assert_eq!(sim.take_journal(), crate::NOTHING);

    sim.update_gpu(2, |gpu| gpu.pci.virtual_functions = 0).unwrap();
    wait_for_names(&host, "gpu-0 gpu-1 gpu-2 gpu-3-mig-7g80gb-0-0 gpu-5 gpu-vfio-2 gpu-vfio-5");
}

#[test]
fn without_an_iommu_or_the_gate_no_vfio_device_is_published_and_doctor_says_how() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[VFIO]);
    host.wait_for_devices(&["gpu-0"]);
    assert_has(kubelet.prepare(&host.claim("a", &["gpu-vfio-0"])).unwrap_err(), "no IOMMU group");
    let report = host.command().args(["doctor", VFIO]).output().unwrap();
    assert_has(String::from_utf8_lossy(&report.stdout), "add intel_iommu=on to the kernel's command line");

    drop(plugin);
    host.sim().set_iommu(Iommu::Legacy).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    assert_has(kubelet.prepare(&host.claim("b", &["gpu-vfio-0"])).unwrap_err(), "PassthroughSupport is off");
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn a_node_with_every_gpu_on_vfio_needs_no_nvidia_driver() {
    let host = host_with_iommu("h100", 2);
    let sim = host.sim();
    (0..2).try_for_each(|gpu| sim.reserve_for_vms(gpu)).and_then(|()| sim.unload()).unwrap();
    ["usr/bin", "etc", &format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)]
        .iter()
        .for_each(|name| std::fs::remove_dir_all(host.path("root").join(name)).unwrap());
    let flags = [&format!("{VFIO},DeviceMetadata=true"), METRICS];
    let (old, kubelet) = host.start(&flags);
    wait_for_names(&host, "gpu-vfio-0 gpu-vfio-1");

    let claim = host.claim("vm", &["gpu-vfio-1"]);
    let devices = kubelet.prepare(&claim).unwrap();
    let edits = host.edits(&devices).unwrap();
    assert_eq!(paths(&edits), ["/dev/vfio/41"]);
    let file = std::fs::read_to_string(edits["mounts"][0]["hostPath"].as_str().unwrap()).unwrap();
    let device = &serde_json::from_str::<serde_json::Value>(&file).unwrap()["requests"][0]["devices"][0];
    assert_eq!(device["attributes"]["resource.kubernetes.io/pciBusID"], json!({"string": "0000:1b:00.0"}));
    assert_has(
        kubelet.prepare(&host.claim("rival", &["gpu-vfio-1"])).unwrap_err(),
        "held by claim default/vm",
    );
    old.wait_for_metric(
        r#"nvidia_dra_prepared_devices{node="node-1",driver="gpu.nvidia.com",device_type="vfio"} 1"#,
    );
    let report = host.command().args(["doctor", VFIO]).output().unwrap();
    let report = String::from_utf8_lossy(&report.stdout);
    assert_has(&report, "2 GPUs can be passed through");
    assert!(
        report
            .lines()
            .all(|line| !line.starts_with("FAILED") || line.contains("runtime") || line.contains("classes")),
        "{report}"
    );

    // A rollout must not halt for lack of a driver, and a lost spec must come back.
    let (_new, kubelet) = host.start(&flags);
    drop(old);
    std::fs::remove_dir_all(host.path("cdi")).unwrap();
    wait_for("the spec", || host.edits(&devices), |now| now.as_ref() == Some(&edits));
    kubelet.unprepare(&claim).unwrap();
    wait_for_the_release(&host);
    assert_eq!((drivers(&host, 1).as_str(), sim.state().unwrap().gpus[1].resets), ("vfio-pci", 1));
    wait_for_names(&host, "gpu-vfio-0 gpu-vfio-1");
}
