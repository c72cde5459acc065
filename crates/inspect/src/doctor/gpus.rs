//! Checks the GPUs through NVML, and the faults that the plugin has recorded.

use model::devices::gpu_name;
use model::faults::{Cause, Fault};
use model::overrides::{EXCLUDE, REPAIRED, RESET};
use node::{Unavailable, fabric};
use nvidia::{Fabric, Inventory, NvmlError, Remap};

use super::finding::{Finding, failed, not_installed, note, ok, or_ok, unchecked};
use super::settings::Settings;
use crate::local::{Gpus, Local};
use output::text::counted;

const DRAIN: &str = "drain the node and reset the GPU, or reboot; `dmesg` has the driver's account";

pub fn nvml(local: &Local<'_>, gpus: Option<&Result<Gpus, Unavailable>>) -> Vec<Finding> {
    let finding = match (gpus, &local.overrides.maintenance) {
        (Some(Ok(gpus)), _) => return answers(gpus, local),
        (None, Some(cause)) => {
            unchecked(format!("the node is in maintenance by {cause}, so no GPU is opened or published"))
        }
        (None, None) => unchecked("there is no libnvidia-ml.so.1 to ask"),
        (Some(Err(error @ Unavailable::Nvml(_, NvmlError::Busy(_)))), _) => unchecked(error),
        (Some(Err(error @ Unavailable::Nvml(_, NvmlError::Hung(_) | NvmlError::Stuck))), _) => {
            failed(error, DRAIN)
        }
        (Some(Err(error)), _) => {
            failed(error, "repair the NVIDIA driver until `nvidia-smi` works on the host")
        }
    };
    vec![finding]
}

fn answers(Gpus { inventory, unmatched_exclusions }: &Gpus, local: &Local<'_>) -> Vec<Finding> {
    let (mut findings, excluded) = (Vec::new(), &local.overrides.excluded);
    if !inventory.gpus.is_empty() {
        findings.push(ok(format!("{} answered", counted(inventory.gpus.len(), "GPU"))));
    } else if inventory.problems.is_empty() && unmatched_exclusions.len() == excluded.len() {
        let fix = "see in `lspci -k -d 10de:` that the GPUs are bound to nvidia, and in `dmesg` why not";
        findings.push(failed("NVML shows no GPU", fix));
    }
    let problem =
        |text: &String| if Inventory::costs_a_device(text) { failed(text, DRAIN) } else { note(text) };
    findings.extend(inventory.problems.iter().map(problem));
    findings.extend(excluded.iter().map(|entry| match unmatched_exclusions.contains(entry) {
        true => note(format!("{entry} in the annotation {EXCLUDE} matches no GPU")),
        false => note(format!("{entry} is excluded, and was not checked")),
    }));
    let unregistered = fabric::unregistered(inventory, local.host, &mut Default::default());
    findings.extend(inventory.gpus.iter().filter_map(|gpu| {
        let cause = unregistered.get(&gpu.uuid)?;
        let fix =
            "start nvidia-fabricmanager, of the driver's version; its log says why a GPU does not register";
        Some(failed(format!("{} is unschedulable: {cause}", gpu_name(gpu)), fix))
    }));
    if unregistered.is_empty() && matches!(inventory.fabric, Fabric::Starting | Fabric::Broken(_)) {
        findings.push(note(format!("{}. Only IMEX claims need it", inventory.fabric)));
    }
    findings
}

/// The plugin can't switch MIG mode on a card that needs a reset for that.
pub fn mig_mode(settings: &Settings, inventory: Option<&Inventory>, node_name: &str) -> Vec<Finding> {
    let gpus = inventory.iter().flat_map(|inventory| &inventory.gpus);
    let off =
        gpus.filter(|gpu| gpu.mig.supported && !gpu.mig.enabled && !gpu.mig.switchable && !gpu.mig.is_vgpu);
    let names = Vec::from_iter(off.map(gpu_name)).join(", ");
    let detail = format!("MIG mode is off on {names}, and this model needs a reset to switch it");
    let fix = format!(
        "for partitions, run `nvidia-smi -i UUID -mig 1` on the node, and then \
         `kubectl annotate --overwrite node {node_name} {RESET}=UUID@$(date +%s)`"
    );
    vec![match settings.installation.partitions_on_demand {
        _ if names.is_empty() => ok("no GPU needs a reset to use MIG"),
        true => failed(format!("{detail}, so no partition is made on demand there"), fix),
        false => note(format!("{detail}; {fix}")),
    }]
}

pub fn health(local: &Local<'_>, inventory: Option<&Inventory>, node_name: &str) -> Vec<Finding> {
    let remaps = inventory.iter().flat_map(|inventory| &inventory.gpus).filter_map(|gpu| match gpu.remap? {
        Remap::Clear | Remap::Unknown => None,
        Remap::Pending => {
            Some(note(format!("{} replaces a bad memory row at its next reset", gpu_name(gpu))))
        }
        Remap::Failed => {
            Some(failed(format!("{} could not replace a bad memory row", gpu_name(gpu)), "replace the GPU"))
        }
    });
    let recorded = match &local.faults {
        _ if local.used_store.is_none() => not_installed(),
        _ if !local.checks_health => {
            vec![unchecked("the gate NVMLDeviceHealthCheck is off, so no fault is recorded")]
        }
        Ok(faults) => {
            let is_here = |fault: &&Fault| inventory.is_none_or(|inventory| fault.concerns(inventory));
            faults.iter().filter(is_here).map(|fault| recorded(fault, node_name)).collect()
        }
        Err(cause) => {
            vec![failed(cause, "remove the file, and look in `dmesg` for XIDs that it may have had")]
        }
    };
    or_ok(recorded.into_iter().chain(remaps), "the plugin has recorded no fault")
}

fn recorded(Fault { location, name, since, cause, asked_for, .. }: &Fault, node_name: &str) -> Finding {
    let annotate =
        |key| format!("`kubectl annotate --overwrite node {node_name} {key}={name}@{}`", since.0.as_second());
    let fix = match (cause, asked_for) {
        (Cause::Xid { .. }, Some(action)) if !action.is_a_reset() => action.to_string(),
        (Cause::Xid { .. }, Some(_)) => {
            format!("delete its pods, and have it reset with {}", annotate(RESET))
        }
        (Cause::Xid { .. }, None) => {
            format!(
                "delete its pods, and have it reset with {}. After a reset of your own, run {}",
                annotate(RESET),
                annotate(REPAIRED)
            )
        }
        (Cause::Lost(_) | Cause::Hung, _) => DRAIN.into(),
        (Cause::Unknown(_), _) => "run the later release that recorded it".into(),
    };
    failed(format!("{} is unschedulable since {}: {cause}", location.title(name), since.0), fix)
}
