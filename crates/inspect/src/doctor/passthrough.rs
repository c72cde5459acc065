//! Checks what VFIO passthrough and Fabric Manager's partitions need.

use model::devices::vfio_name;
use node::FabricManager;
use nvidia::nvfm::{Error, Request};

use super::finding::{Finding, failed, note, ok, or_ok, unchecked};
use super::settings::Settings;
use crate::local::Local;
use output::text::counted;

/// Whether the node needs no NVIDIA driver.
pub fn is_only_for_vms(settings: &Settings) -> bool {
    settings.installation.bus_features.passthrough
        && settings.installation.host.kernel().has_only_gpus_for_vms()
}

pub fn vfio(settings: &Settings, local: &Local<'_>) -> Vec<Finding> {
    if !settings.installation.bus_features.passthrough {
        return Vec::new();
    }
    let (kernel, mut findings) = (local.host.kernel(), Vec::new());
    let gpus = kernel.pci_gpus();
    if gpus.is_empty() {
        return vec![unchecked("the PCI bus has no NVIDIA GPU")];
    }
    if gpus.iter().all(|gpu| gpu.group.is_none()) {
        let fix = "turn VT-d or AMD-Vi on in the firmware; on Intel, add intel_iommu=on to the kernel's command line; \
                   then reboot";
        return vec![failed("the node has no IOMMU, so it publishes no VFIO device", fix)];
    }
    for (position, gpu) in gpus.iter().enumerate() {
        let name = format!("{} ({})", vfio_name(position), gpu.address);
        if let Err(cause) = gpu.usable_group() {
            findings.push(failed(format!("{name} is not published"), cause));
        } else if gpu.driver.is_none() && !local.passed_through().contains(&gpu.address) {
            findings.push(failed(format!("{name} has no driver"), "bind it to nvidia or to vfio-pci"));
        }
    }
    if kernel.registered_pci_driver("vfio-pci").is_none() && kernel.vfio_container_node().is_none() {
        findings.push(match local.used_store {
            Some(_) => failed("the module vfio-pci is not loaded", "run `modprobe vfio-pci` on the host"),
            None => note("the module vfio-pci is not loaded; the plugin loads it"),
        });
    }
    if kernel.has_kernel_mode_setting() {
        findings
            .push(note("nvidia-drm has modeset=1, with which an unbind may hang; load it with modeset=0"));
    }
    or_ok(findings, format!("{} can be passed through", counted(gpus.len(), "GPU")))
}

pub fn fabric_partitions(settings: &Settings, local: &Local<'_>) -> Vec<Finding> {
    if !settings.installation.bus_features.fabric_partitions {
        return Vec::new();
    }
    if !local.host.kernel().has_managed_fabric() {
        return vec![note("the node has no NVSwitch, so its claims need no fabric partition")];
    }
    let manager = FabricManager { host: local.host.clone(), endpoint: settings.fabric_manager.clone() };
    vec![match manager.ask(Request::List) {
        Ok(all) => {
            let active = all.iter().filter(|partition| partition.is_active).count();
            ok(format!("Fabric Manager has {}, and {active} active", counted(all.len(), "partition")))
        }
        Err(cause @ Error::NotSupported) => {
            failed(cause, "set that in fabricmanager.cfg, and restart Fabric Manager")
        }
        Err(cause) => failed(
            cause,
            "start nvidia-fabricmanager with FM_CMD_UNIX_SOCKET_PATH=/run/nvidia-fabricmanager/socket, or set \
             NVIDIA_FABRICMANAGER_ADDRESS",
        ),
    }]
}
