//! The Go driver's VFIO claims.

use gpu_sim::model::pci::{AUDIO, Function, VFIO as VFIO_PCI};
use serde_json::json;
use testkit::{GoClaim, GoDriver, Host, names_in, wait_for, wait_until};

use super::fabric_partitions::{GATES, active, host_with_fabric};
use super::{VFIO, drivers, host_with_iommu, paths, wait_for_names, wait_for_the_release};
use crate::each;

/// Leaves a GPU as the Go driver does: on VFIO, with its audio function on no driver.
fn pass_through(host: &Host, gpu: usize, name: &str) -> GoClaim {
    let take = |gpu: &mut gpu_sim::model::state::Gpu| {
        let on_vfio = Function { driver_override: Some(VFIO_PCI.into()), ..Function::bound_to(VFIO_PCI) };
        gpu.pci.functions = vec![on_vfio, Function::default()];
    };
    host.sim().update_gpu(gpu, take).unwrap();
    let (device, address) = (format!("gpu-vfio-{gpu}"), host.sim().state().unwrap().gpus[gpu].address());
    let mut claim = GoClaim::vfio(&host.claim(name, &[&device]).uid, &device, &address);
    (claim.entry["namespace"], claim.entry["name"]) = ("default".into(), name.into());
    claim
}

fn leave(host: &Host, claims: &[&GoClaim]) {
    GoDriver::new(host.sim().state().unwrap().boot_id, claims).write(&host.state(""), &host.path("cdi"));
}

fn with_ids(ids: &[&str]) -> Vec<testkit::Device> {
    vec![testkit::Device { cdi_ids: ids.iter().map(|id| id.to_string()).collect(), ..Default::default() }]
}

#[test]
fn a_running_virtual_machine_keeps_its_gpu_ids_and_metadata_and_the_gpu_comes_back_with_no_reboot() {
    let host = host_with_iommu("l4", 2);
    let mut theirs = pass_through(&host, 0, "vm");
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig", "iommu": {"enableAPIDevice": true}});
    theirs.entry["status"]["allocation"]["devices"]["config"] =
        json!([{"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]);
    leave(&host, &[&theirs]);
    let file = host.state("dra-device-metadata/default_vm/gpu/metadata.json");
    testkit::write(
        &file,
        json!({"metadata": {"uid": "uid-vm"}, "podClaimName": "card"}).to_string().repeat(2),
    );
    let (plugin, kubelet) = host.start(&[VFIO]);

    let devices = with_ids(&[&theirs.cdi_id, "gpu.nvidia.com/metadata=uid-vm_gpu"]);
    let edits = wait_for("the specs", || host.edits(&devices), Option::is_some).unwrap();
    assert_eq!(paths(&edits), ["/dev/vfio/40", "/dev/vfio/vfio"]);
    let place = "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/card/gpu/gpu.nvidia.com-metadata.json";
    assert_eq!(each(&edits["mounts"], "containerPath"), [place]);
    wait_for_names(&host, "gpu-1 gpu-vfio-0 gpu-vfio-1");
    assert_eq!(host.sim().take_journal(), crate::NOTHING);

    kubelet.unprepare(&host.claim("vm", &["gpu-vfio-0"])).unwrap();
    wait_for_the_release(&host);
    let gpu = host.sim().state().unwrap().gpus.swap_remove(0);
    assert_eq!((drivers(&host, 0), gpu.resets, gpu.persistence), (format!("nvidia {AUDIO}"), 1, true));
    wait_for_names(&host, "gpu-0 gpu-1 gpu-vfio-0 gpu-vfio-1");
    assert_eq!(names_in(host.path("cdi")).len(), 1);
    drop(plugin);
    let _running = host.start(&[VFIO]);
    wait_until("the end of the takeover", || !host.state("dra-device-metadata").exists());
}

#[test]
fn a_gpu_that_the_go_driver_left_with_no_driver_comes_back_even_with_the_gate_off() {
    let host = host_with_iommu("l4", 1);
    let mut theirs = pass_through(&host, 0, "vm");
    host.sim().update_gpu(0, |gpu| gpu.pci.functions[0].driver = None).unwrap();
    theirs.entry["preparedDevices"] = json!(null);
    leave(&host, &[&theirs]);
    // Real NVML does not start without a GPU.
    host.sim().fail("nvmlInit", gpu_sim::Effect::Unknown, None).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_event("took over 1 of the Go driver's claims");
    host.sim().repair().unwrap();
    kubelet.unprepare(&host.claim("vm", &["gpu-vfio-0"])).unwrap();
    host.wait_for_devices(&["gpu-0"]);
    wait_for_the_release(&host);
}

#[test]
fn its_fabric_partition_is_deactivated_once_the_module_id_is_known() {
    let host = host_with_fabric();
    leave(&host, &[&pass_through(&host, 1, "vm")]);
    host.sim().update(|state| state.fabric_manager.as_mut().unwrap().active = [5].into()).unwrap();
    let (_plugin, kubelet) = host.start(&[GATES]);
    let claim = host.claim("vm", &["gpu-vfio-1"]);
    kubelet.prepare(&claim).unwrap();
    assert_eq!(active(&host), [5]);
    kubelet.unprepare(&claim).unwrap();
    wait_for_the_release(&host);
    assert_eq!(host.sim().take_journal().last().unwrap(), "deactivate 5");
}

#[test]
fn an_adopted_claim_keeps_its_gpu_through_a_reboot_that_reveals_the_uuid() {
    let host = host_with_iommu("l4", 2);
    leave(&host, &[&pass_through(&host, 0, "vm")]);
    let (plugin, _) = host.start(&[VFIO]);
    host.wait_for_event("took over 1 of the Go driver's claims");
    drop(plugin);
    host.sim().reboot().unwrap();

    let ((_plugin, kubelet), claim) = (host.start(&[VFIO]), host.claim("vm", &["gpu-vfio-0"]));
    wait_for_names(&host, "gpu-1 gpu-vfio-0 gpu-vfio-1");
    kubelet.prepare(&claim).unwrap();
    testkit::assert_has(kubelet.prepare(&host.claim("job", &["gpu-0"])).unwrap_err(), "gpu-0");
    assert_eq!(names_in(host.state("holders").join(host.uuid(0))), ["uid-vm"]);
    kubelet.unprepare(&claim).unwrap();
    wait_for_the_release(&host);
}
