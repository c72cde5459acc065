//! What keeps a new container from starting on a device, whether its claim is new or not.
//!
//! A refusal undoes nothing, so the containers that run keep what they have.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Error, HeldDevice, Preparer, Record};
use crate::device_plugins::DevicePlugins;
use crate::faults::Faults;
use crate::node::NodeSnapshot;

/// The health watch wakes the GPUs first, which takes up to 3 s for each.
const FIRST_CHECK_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("{0} has become unhealthy: {1}. Recreate the pod, so that it gets another")]
    Unhealthy(String, String),
    #[error("{0} can't be used now: {1}")]
    NotNow(String, String),
}

impl HeldDevice {
    /// A claim can tolerate a fault, to diagnose it. Admin access needs no healthy device.
    pub(super) fn check(
        &self,
        faults: &Faults,
        device_plugins: &DevicePlugins,
        node: Option<&NodeSnapshot>,
    ) -> Result<(), Unusable> {
        if self.admin_access {
            return Ok(());
        }
        if let Some(fault) =
            faults.at(&self.location()).find(|fault| !fault.is_tolerated_by(&self.tolerations))
        {
            return Err(Unusable::Unhealthy(self.name.clone(), fault.cause.to_string()));
        }
        // After a reboot, the kubelet is quicker than the fabric manager.
        let unregistered = node.and_then(|node| node.unregistered.get(&self.uuid).cloned());
        let contested = || Some(device_plugins.conflict(node?.inventory.gpu(&self.uuid)?)?.to_string());
        unregistered
            .or_else(contested)
            .map_or(Ok(()), |cause| Err(Unusable::NotNow(self.name.clone(), cause)))
    }
}

impl Preparer {
    pub(super) async fn check_devices(&self, record: &Record, node: &Arc<NodeSnapshot>) -> Result<(), Error> {
        let mut checked = self.checked.clone();
        for device in record.owned().filter(|device| node.inventory.gpu(&device.uuid).is_some()) {
            let waited =
                timeout(FIRST_CHECK_LIMIT, checked.wait_for(|checked| checked.covers(&device.uuid))).await;
            if !waited.is_ok_and(|found| found.is_ok()) {
                return Err(Unusable::NotNow(
                    device.name.clone(),
                    "its health has not been checked yet".into(),
                )
                .into());
            }
        }
        let files = self.files.clone();
        let device_plugins =
            spawn_blocking(move || files.find_device_plugins()).await.map_err(|_| Error::Bug)?;
        let faults = self.files.faults.borrow();
        Ok(record.devices.iter().try_for_each(|device| device.check(&faults, &device_plugins, Some(node)))?)
    }
}
