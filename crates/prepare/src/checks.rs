//! The checks that keep a new container from starting on a device, for both new and already prepared claims.
//!
//! A failed check undoes nothing, so running containers keep their devices.

use std::sync::Arc;
use std::time::Duration;

use model::record::{HeldDevice, Record};
use node::NodeSnapshot;
use node::device_plugins::DevicePlugins;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::context::Context;
use crate::effects::EFFECTS;
use crate::error::{Error, Unusable};

/// How long to wait for the first health check. The health monitor first wakes the GPUs, which takes up to 3 s each.
const FIRST_CHECK_LIMIT: Duration = Duration::from_secs(30);

/// Checks that a container may start on the device. A claim can tolerate a fault in order to diagnose it, and admin
/// access skips all checks.
pub fn check_device(
    context: &Context,
    device: &HeldDevice,
    device_plugins: &DevicePlugins,
    node: Option<&NodeSnapshot>,
) -> Result<(), Unusable> {
    if device.admin_access {
        return Ok(());
    }
    let (faults, location) = (context.faults.borrow(), device.location());
    if let Some(fault) =
        faults.at(&location).find(|fault| !fault.is_tolerated_by(context.store.driver, &device.tolerations))
    {
        return Err(Unusable::Unhealthy(device.name.clone(), fault.cause.to_string()));
    }
    if device
        .kind
        .vfio()
        .is_some_and(|vfio| context.bus().at(vfio.address).is_some_and(|gpu| gpu.pci.is_off_the_bus))
    {
        return Err(Unusable::Unhealthy(device.name.clone(), "it has fallen off the bus".into()));
    }
    // After a reboot, the kubelet can ask before the fabric manager has registered the GPU.
    let unregistered = node.and_then(|node| node.unregistered.get(&device.uuid).cloned());
    let conflict = || Some(device_plugins.conflict(node?.known_gpu(&device.uuid)?)?.to_string());
    unregistered.or_else(conflict).map_or(Ok(()), |cause| Err(Unusable::NotNow(device.name.clone(), cause)))
}

/// Checks all of a claim's devices, after waiting for the health monitor's first check of their GPUs.
pub async fn check_devices(
    context: &Arc<Context>,
    record: &Record,
    node: Option<&Arc<NodeSnapshot>>,
) -> Result<(), Error> {
    // The health monitor leaves a GPU alone once a VFIO claim has begun to take it.
    let is_watched = |device: &&HeldDevice| {
        node.is_some_and(|node| node.inventory.gpu(&device.uuid).is_some())
            && !context
                .bus()
                .gpu(&device.uuid)
                .is_some_and(|gpu| gpu.is_passed_through && device.kind.vfio().is_some())
    };
    for device in record.owned().filter(is_watched) {
        wait_for_first_check(context, device).await?;
    }
    // A plain claim needs no other thread here, which would add a tenth to its prepare.
    let device_plugins = match context.device_plugins.clone().map(|finder| (finder.fresh(), finder)) {
        None => DevicePlugins::default(),
        Some((Some(found), _)) => found,
        Some((None, finder)) => spawn_blocking(move || finder.find()).await.map_err(|_| Error::Bug)?,
    };
    for device in &record.devices {
        check_device(context, device, &device_plugins, node.map(Arc::as_ref))?;
    }
    let Some(node) = node else { return Ok(()) };
    for effect in EFFECTS.into_iter().filter(|effect| effect.needs_check(record)) {
        let (context, record, node) = (context.clone(), record.clone(), node.clone());
        spawn_blocking(move || effect.check(&context, &record, &node)).await.map_err(|_| Error::Bug)??;
    }
    Ok(())
}

async fn wait_for_first_check(context: &Context, device: &HeldDevice) -> Result<(), Unusable> {
    let (mut checked, mut states) = (context.checked.clone(), context.states.clone());
    let is_gone = |node: &NodeSnapshot| node.known_gpu(&device.uuid).is_none();
    let cause = tokio::select! {
        biased;
        Ok(_) = checked.wait_for(|checked| checked.covers(&device.uuid)) => return Ok(()),
        // No check will come for a GPU that has been excluded since the scan, or that a VFIO claim has taken.
        Ok(_) = states.wait_for(|state| state.ready().is_some_and(is_gone)) => "the node no longer shows its GPU",
        () = sleep(FIRST_CHECK_LIMIT) => "its health has not been checked yet",
    };
    Err(Unusable::NotNow(device.name.clone(), cause.into()))
}
