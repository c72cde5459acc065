//! What keeps a new container from starting on a device, whether its claim is new or not.
//!
//! A refusal undoes nothing, so the containers that run keep what they have.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Error, HeldDevice, Preparer, Record};
use crate::faults::Faults;
use crate::node::Node;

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
    pub(super) fn check(&self, faults: &Faults, node: Option<&Node>) -> Result<(), Unusable> {
        if self.admin_access {
            return Ok(());
        }
        if let Some(fault) = faults.at(&self.site()).find(|fault| !fault.is_tolerated_by(&self.tolerations)) {
            return Err(Unusable::Unhealthy(self.name.clone(), fault.cause.to_string()));
        }
        // After a reboot, the kubelet is quicker than the fabric manager.
        let unregistered = node.and_then(|node| node.unregistered.get(&self.uuid));
        unregistered.map_or(Ok(()), |cause| Err(Unusable::NotNow(self.name.clone(), cause.clone())))
    }
}

impl Preparer {
    pub(super) async fn check_devices(&self, record: &Record, node: &Arc<Node>) -> Result<(), Error> {
        let gpus = || record.owned().filter_map(|device| Some((device, node.inventory.gpu(&device.uuid)?)));
        let not_now = |device: &HeldDevice, cause: String| Unusable::NotNow(device.name.clone(), cause);
        let mut checked = self.checked.clone();
        for (device, gpu) in gpus() {
            let waited =
                timeout(FIRST_CHECK_LIMIT, checked.wait_for(|checked| checked.covers(&gpu.uuid))).await;
            if !waited.is_ok_and(|found| found.is_ok()) {
                return Err(not_now(device, "its health has not been checked yet".into()).into());
            }
        }
        record.devices.iter().try_for_each(|device| device.check(&self.files.faults.borrow(), Some(node)))?;

        let Some(finder) = self.device_plugins.clone() else { return Ok(()) };
        let found = spawn_blocking(move || finder.find()).await.map_err(|_| Error::Bug)?;
        match gpus().find_map(|(device, gpu)| Some(not_now(device, found.rivalry(gpu)?.to_string()))) {
            Some(refusal) => Err(refusal.into()),
            None => Ok(()),
        }
    }
}
