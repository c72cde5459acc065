//! The Events about a fault: one on the Node, and one on each pod that holds the faulty device.

use kubelet_plugin::PodRef;
use model::faults::Fault;
use model::overrides::{REPAIRED, RESET};
use model::repair::{Need, RepairMode, RepairSettings};
use node::NodeSnapshot;
use prepare::Context;

use crate::repair::now;

/// The Node's Event names this many pods, and counts the rest.
const MAX_NAMED: usize = 4;

/// `is_listed` says whether the fault is an XID that counts by itself, whatever the driver asks for.
pub fn announce(
    context: &Context,
    fault: &Fault,
    node: &NodeSnapshot,
    is_listed: bool,
    repair: RepairSettings,
) {
    let Fault { location, name, cause, asked_for, .. } = fault;
    let gpu = node.known_gpu(&location.gpu);
    let asked = asked_for.map(|action| format!(", and {action}")).unwrap_or_default();
    let address =
        gpu.and_then(|gpu| gpu.pci_address).map(|address| format!(" at {address}")).unwrap_or_default();
    let (device, identity) = (location.title(name), format!("The GPU is {}{address}", location.gpu));

    let mut affected = Vec::new();
    let holders = context.holders_of(&location.gpu);
    for record in holders
        .iter()
        .flatten()
        .filter(|record| record.owned().any(|held| held.location().overlaps(location)))
    {
        let message = format!(
            "{device} of claim {} has become unhealthy: {cause}{asked}. {identity}. No container can start or restart on it, so delete this pod",
            record.name
        );
        for pod in &record.pods {
            let own = PodRef { name: pod.name.clone(), uid: pod.uid.clone() };
            context.events.warn_pod(&record.namespace, &own, "GpuUnhealthy", &message);
            affected.push(format!("{}/{}", record.namespace, pod.name));
        }
    }
    let pods = match affected.split_at(affected.len().min(MAX_NAMED)) {
        _ if holders.is_err() => "Its pods are unknown".into(),
        ([], _) => "No pod holds it".into(),
        (named, []) => format!("Affected pods: {}", named.join(", ")),
        (named, rest) => format!("Affected pods: {} and {} more", named.join(", "), rest.len()),
    };
    let history = context.store.repairs.get(&location.gpu).unwrap_or_default();
    let need = history.need(&[fault], gpu, Some(repair.max_resets), &now(node));
    let remedy = remedy(fault, need, is_listed, repair.mode, &context.node_name);
    context.events.warn(
        "GpuUnhealthy",
        &format!("{device} is unschedulable: {cause}{asked}. {identity}. {pods}. {remedy}"),
    );
}

fn remedy(fault: &Fault, need: Option<Need>, is_listed: bool, mode: RepairMode, node: &str) -> String {
    let annotate = |key| {
        format!("kubectl annotate --overwrite node {node} {key}={}@{}", fault.name, fault.since.0.as_second())
    };
    match fault.asked_for {
        _ if let Some(Need::Replacement(why)) = &need => format!("It must be replaced: {why}"),
        _ if fault.is_off_the_bus() => {
            "It returns when it answers again, which usually takes a reboot".into()
        }
        _ if fault.cause.xid().is_none() => "It returns when it answers again".into(),
        Some(action) if !action.is_a_reset() => "It returns when that is done".into(),
        _ if let Some(Need::Reboot(why)) = &need => format!("It needs a reboot: {why}"),
        _ if mode > RepairMode::Observe => "The plugin resets it once no claim holds it".into(),
        None if is_listed => {
            format!(
                "To have it reset, run: {}. After a reset of your own, run: {}",
                annotate(RESET),
                annotate(REPAIRED)
            )
        }
        _ => format!("It returns after any reset. To have it reset, run: {}", annotate(RESET)),
    }
}
