//! What keeps a new container from starting on a device, whether its claim is new or not.
//!
//! A refusal undoes nothing, so the containers that run keep what they have.

use std::sync::Arc;
use std::time::Duration;

use model::record::{HeldDevice, Record};
use node::NodeSnapshot;
use node::device_plugins::DevicePlugins;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::context::Context;
use crate::error::{Error, Unusable};

/// The health watch wakes the GPUs first, which takes up to 3 s for each.
const FIRST_CHECK_LIMIT: Duration = Duration::from_secs(30);

/// A claim can tolerate a fault, to diagnose it. Admin access needs no healthy device.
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
    // After a reboot, the kubelet is quicker than the fabric manager.
    let unregistered = node.and_then(|node| node.unregistered.get(&device.uuid).cloned());
    let contested = || Some(device_plugins.conflict(node?.inventory.gpu(&device.uuid)?)?.to_string());
    unregistered.or_else(contested).map_or(Ok(()), |cause| Err(Unusable::NotNow(device.name.clone(), cause)))
}

/// Checks all of a claim's devices, once the health watch has seen their GPUs.
pub async fn check_devices(
    context: &Arc<Context>,
    record: &Record,
    node: &NodeSnapshot,
) -> Result<(), Error> {
    let mut checked = context.checked.clone();
    for device in record.owned().filter(|device| node.inventory.gpu(&device.uuid).is_some()) {
        let waited =
            timeout(FIRST_CHECK_LIMIT, checked.wait_for(|checked| checked.covers(&device.uuid))).await;
        if !waited.is_ok_and(|found| found.is_ok()) {
            return Err(
                Unusable::NotNow(device.name.clone(), "its health has not been checked yet".into()).into()
            );
        }
    }
    let searcher = context.clone();
    let device_plugins =
        spawn_blocking(move || searcher.find_device_plugins()).await.map_err(|_| Error::Bug)?;
    Ok(record
        .devices
        .iter()
        .try_for_each(|device| check_device(context, device, &device_plugins, Some(node)))?)
}
