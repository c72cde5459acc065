//! Computes the health of each device for the kubelet.

use std::collections::BTreeMap;
use std::sync::Arc;

use kubelet_plugin::{DeviceHealth, Health};
use model::devices::{Bus, BusGpu, DeviceLocation, Use};
use model::faults::{Checked, Faults};
use node::NodeState;
use prepare::Context;
use process::supervisor;
use store::Store;
use tokio::sync::watch;
use tokio::task::JoinError;

use crate::withheld::UNCHECKED;

/// Spawns a task on the current runtime that updates the report whenever the node's state or its faults change.
pub fn report(context: Arc<Context>, checks_health: bool) -> watch::Receiver<Vec<DeviceHealth>> {
    let (mut states, mut faults) = (context.states.clone(), context.faults.clone());
    let (mut buses, mut checks) = (context.buses.clone(), context.checked.clone());
    let (latest, report) = watch::channel(Vec::new());
    supervisor::spawn("the report of the devices' health", async move {
        loop {
            // Read `checks` before `faults`, since a GPU counts as checked only after its faults are known.
            let checked = Some(checks.borrow_and_update().clone()).filter(|_| checks_health);
            let (state, known) = (states.borrow_and_update().clone(), faults.borrow_and_update().clone());
            let (own, bus) = (context.clone(), buses.borrow_and_update().clone());
            let list = tokio::task::spawn_blocking(move || {
                devices(&state, &bus, &known, checked.as_ref(), &own.store, own.policy.on_demand)
            });
            let devices = match list.await.map_err(JoinError::try_into_panic) {
                Ok(devices) => devices,
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                Err(Err(_stopping)) => return,
            };
            let now = devices.into_iter().map(|(device, health)| DeviceHealth {
                pool: context.node_name.clone(),
                device,
                health,
            });
            latest.send_if_modified(|before| std::mem::replace(before, now.collect()) != *before);
            tokio::select! {
                changed = states.changed() => if changed.is_err() { return },
                Ok(()) = faults.changed() => {}
                Ok(()) = buses.changed() => {}
                Ok(()) = checks.changed() => {}
            }
        }
    });
    report
}

/// Returns the health of every allocatable device, and of devices that claims hold on GPUs which the scan lacks.
/// `checked` is `None` if health checks are off.
fn devices(
    state: &NodeState,
    bus: &Bus,
    faults: &Faults,
    checked: Option<&Checked>,
    store: &Store,
    on_demand: bool,
) -> BTreeMap<String, Health> {
    let otherwise = |location: &DeviceLocation| match state {
        NodeState::Ready(node) if node.inventory.gpu(&location.gpu).is_some() => {
            match (node.unregistered.get(&location.gpu), checked) {
                (Some(cause), _) => Health::Unhealthy(cause.clone()),
                (None, Some(checked)) if checked.covers(&location.gpu) => Health::Healthy,
                (None, Some(_)) => Health::Unknown(UNCHECKED.into()),
                (None, None) => Health::Unknown("health checks are off".into()),
            }
        }
        NodeState::Ready(node) if node.inventory.silent.is_empty() && node.inventory.unlisted == 0 => {
            Health::Unknown("the GPU is excluded, or gone".into())
        }
        NodeState::Ready(node) => Health::Unhealthy(node.inventory.problems.join("; ")),
        NodeState::Unavailable(cause) => Health::Unhealthy(cause.clone()),
        NodeState::Maintenance(cause) => Health::Unknown(cause.clone()),
        NodeState::Unknown => Health::Unknown("the plugin is starting".into()),
    };
    let health = |location: DeviceLocation| {
        let causes = faults
            .at(&location)
            .map(|fault| fault.cause.to_string())
            .reduce(|all, cause| format!("{all}; {cause}"));
        causes.map_or_else(|| otherwise(&location), Health::Unhealthy)
    };

    let mut locations = BTreeMap::new();
    if let Some(node) = state.ready() {
        // An on-demand partition can still exist after its feature gate is turned off.
        let usage =
            if on_demand || !node.holdings.made.is_empty() { Use::OnDemand } else { Use::CurrentLayout };
        for gpu in &node.inventory.gpus {
            locations.extend(
                node.catalogue()
                    .allocatable(gpu, usage)
                    .iter()
                    .map(|device| (device.name(), device.location())),
            );
        }
    }
    let is_listed = |gpu: &String| {
        state.ready().is_some_and(|node| {
            let is_withheld = node.holdings.withheld.iter().any(|location| location.gpu == *gpu);
            node.inventory.gpu(gpu).is_some() && !node.holdings.renamed.contains(gpu) && !is_withheld
        })
    };
    for gpu in store.claims.indexed_gpus().unwrap_or_default().iter().filter(|gpu| !is_listed(gpu)) {
        for record in
            store.claims.read_holders(gpu).into_iter().flatten().flatten().filter(|record| !record.salvaged)
        {
            let held = record.owned().filter(|device| device.uuid == *gpu && device.kind.is_for_cuda());
            locations.extend(held.map(|device| (device.name.clone(), device.location())));
        }
    }
    let of_vfio = |gpu: &BusGpu| match gpu {
        _ if gpu.pci.is_off_the_bus => Health::Unhealthy("it has fallen off the bus".into()),
        _ if gpu.is_reserved_for_vms() && faults.of(&gpu.uuid).next().is_none() => {
            Health::Unknown("it is on the PCI bus, and only its virtual machine can tell more".into())
        }
        _ => health(DeviceLocation::whole(&gpu.uuid)),
    };
    let vfio =
        bus.gpus.iter().filter(|gpu| gpu.is_passed_through || bus.offers_vfio && gpu.pci.group.is_some());
    let for_cuda = locations.into_iter().map(|(name, location)| (name, health(location)));
    for_cuda.chain(vfio.map(|gpu| (gpu.name.clone(), of_vfio(gpu)))).collect()
}
