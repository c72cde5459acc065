use gpu_sim::Iommu;
use gpu_sim::model::pci::{AUDIO, Function};
use serde_json::json;
use testkit::{assert_has, wait_for};

use super::{
    VFIO, claim_with_iommu, drivers, host_with_iommu, named, paths, wait_for_names, wait_for_the_release,
};
use crate::mig::{own_nodes, small};

#[test]
fn a_gpu_goes_to_vfio_with_its_audio_function_and_comes_back_reset_with_its_settings() {
    let host = host_with_iommu("l4", 2);
    let sim = host.sim();
    sim.update_gpu(0, |gpu| {
        gpu.pci.functions.push(Function::bound_to(AUDIO));
        (gpu.persistence, gpu.power.watts) = (true, 300);
    })
    .and_then(|()| sim.set_time_slice(0, "long"))
    .unwrap();
    let before = sim.state().unwrap().gpus.swap_remove(0);
    let (plugin, kubelet) = host.start(&[VFIO]);

    let claim = host.claim("vm", &["gpu-vfio-0"]);
    let devices = kubelet.prepare(&claim).unwrap();
    let edits = host.edits(&devices).unwrap();
    assert_eq!(
        (paths(&edits), &edits["env"]),
        (vec!["/dev/vfio/40"], &json!(["NVIDIA_VISIBLE_DEVICES=void"]))
    );
    assert!(edits["mounts"].is_null() && edits["hooks"].is_null(), "{edits}");
    assert_eq!(drivers(&host, 0), "vfio-pci[vfio-pci] vfio-pci[vfio-pci]");
    wait_for_names(&host, "gpu-1 gpu-vfio-0 gpu-vfio-1");
    let health = wait_for("health", || kubelet.health("v1"), |health| !health.contains_key("gpu-0"));
    assert!(health["gpu-vfio-0"].starts_with("Unknown") && health["gpu-vfio-1"] == "Healthy", "{health:?}");
    sim.take_journal();
    assert_eq!(kubelet.prepare(&claim).unwrap(), devices);
    assert_eq!(sim.take_journal(), crate::NOTHING, "a second prepare leaves the virtual machine alone");

    kubelet.unprepare(&claim).unwrap();
    wait_for_the_release(&host);
    let steps =
        Vec::from_iter(sim.take_journal().into_iter().filter(|line| !line.starts_with("driver_override")));
    let expected = [
        "unbind vfio-pci 0000:1a:00.0",
        "unbind vfio-pci 0000:1a:00.1",
        "reset 0000:1a:00.0 1",
        "bind nvidia 0000:1a:00.0",
        "bind snd_hda_intel 0000:1a:00.1",
    ];
    assert_eq!(steps, expected);
    assert_eq!(sim.state().unwrap().gpus[0], gpu_sim::model::state::Gpu { resets: 1, ..before });
    wait_for_names(&host, "gpu-0 gpu-1 gpu-vfio-0 gpu-vfio-1");
    assert!(
        !plugin.log().contains("unschedulable:")
            && !host.state("faults.json").metadata().is_ok_and(|file| file.len() > 80),
        "{}",
        plugin.log()
    );
}

#[test]
fn the_config_chooses_the_legacy_or_the_iommufd_nodes() {
    let host = host_with_iommu("l4", 1);
    host.sim().reserve_for_vms(0).unwrap();
    let (_plugin, kubelet) = host.start(&[VFIO]);
    for (kernel, policy, has_api, expected) in [
        (Iommu::Iommufd, "LegacyOnly", true, &["/dev/vfio/40", "/dev/vfio/vfio"][..]),
        (Iommu::Iommufd, "PreferIommuFD", false, &["/dev/vfio/devices/vfio0"]),
        (Iommu::Iommufd, "PreferIommuFD", true, &["/dev/vfio/devices/vfio0", "/dev/iommu"]),
        (Iommu::Legacy, "PreferIommuFD", true, &["/dev/vfio/40", "/dev/vfio/vfio"]),
    ] {
        host.sim().set_iommu(kernel).unwrap();
        let claim = claim_with_iommu(
            &host,
            "vm",
            "gpu-vfio-0",
            json!({"backendPolicy": policy, "enableAPIDevice": has_api}),
        );
        assert_eq!(paths(&host.edits(&kubelet.prepare(&claim).unwrap()).unwrap()), expected);
        kubelet.unprepare(&claim).unwrap();
    }
    let claim = claim_with_iommu(&host, "bad", "gpu-vfio-0", json!({"backendPolicy": "legacyonly"}));
    assert_has(kubelet.prepare(&claim).unwrap_err(), "LegacyOnly");
}

#[test]
fn gpus_that_come_back_with_each_others_minors_are_not_mixed_up() {
    let host = host_with_iommu("l4", 2);
    let (_plugin, kubelet) = host.start(&[VFIO]);
    let claims = [0, 1].map(|gpu| host.claim(&format!("vm{gpu}"), &[&format!("gpu-vfio-{gpu}")]));
    claims.iter().for_each(|claim| drop(kubelet.prepare(claim).unwrap()));
    wait_for_names(&host, "gpu-vfio-0 gpu-vfio-1");
    claims.iter().rev().for_each(|claim| kubelet.unprepare(claim).unwrap());
    wait_for_the_release(&host);

    let edits = host.edits(&kubelet.prepare(&host.claim("job", &["gpu-0"])).unwrap()).unwrap();
    assert_has(edits["env"].to_string(), host.uuid(1));
    assert_eq!(own_nodes(&edits).last().unwrap(), "/dev/nvidia0 195:0");
    let devices = wait_for_names(&host, "gpu-0 gpu-1 gpu-vfio-0 gpu-vfio-1");
    assert_eq!(
        named(&devices, "gpu-0")["consumesCounters"],
        named(&devices, "gpu-vfio-1")["consumesCounters"]
    );
    assert_has(
        kubelet.prepare(&host.claim("rival", &["gpu-vfio-1"])).unwrap_err(),
        "held by claim default/job",
    );
}

#[test]
fn one_gpu_serves_a_partition_and_then_a_virtual_machine_while_the_other_stays_watched() {
    let host = host_with_iommu("h100", 2);
    let (_plugin, kubelet) = host.start(&[&format!("{VFIO},DynamicMIG=true")]);
    let (part, vm) = (host.claim("part", &[&small(0)]), host.claim("vm", &["gpu-vfio-0"]));
    kubelet.prepare(&part).unwrap();
    assert_has(kubelet.prepare(&vm).unwrap_err(), "held by claim default/part");
    kubelet.unprepare(&part).unwrap();
    kubelet.prepare(&vm).unwrap();
    kubelet.prepare(&part).unwrap_err();

    host.sim().xid(1, 48).unwrap();
    let health =
        wait_for("the fault", || kubelet.health("v1"), |health| health["gpu-1"].starts_with("Unhealthy"));
    assert_eq!(health["gpu-vfio-1"], health["gpu-1"]);
    assert_has(kubelet.prepare(&host.claim("late", &["gpu-vfio-1"])).unwrap_err(), "has become unhealthy");
    kubelet.unprepare(&vm).unwrap();
    wait_for("the partition", || kubelet.prepare(&part), Result::is_ok).unwrap();
}
