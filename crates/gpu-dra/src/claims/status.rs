//! Writes each prepared device's real identity into its claim's status, off the prepare path.

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use k8s_openapi::api::resource::v1::AllocatedDeviceStatus;
use k8s_openapi::apimachinery::pkg::runtime::RawExtension;
use kubelet_plugin::{ClaimError, ClaimRef};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::{HeldDevice, Preparer};
use crate::DRIVER_NAME;

/// So that the write does not compete with the pod's start, and a claim that ends at once costs none.
const DELAY: Duration = Duration::from_secs(1);
const BETWEEN_WRITES: Duration = Duration::from_millis(20);

/// The UIDs of the claims whose status may be behind.
#[derive(Default)]
pub struct StatusQueue {
    due: Mutex<BTreeSet<String>>,
    grown: Notify,
}

impl StatusQueue {
    pub(super) fn add(&self, uids: impl IntoIterator<Item = String>) {
        self.due().extend(uids);
        self.grown.notify_one();
    }

    /// A round ends at the first failure. The next starts behind it, so that one claim can't hold up the rest.
    fn take_from_after(&self, last_failed: &str) -> VecDeque<String> {
        let mut due = VecDeque::from_iter(std::mem::take(&mut *self.due()));
        due.rotate_left(due.partition_point(|uid| uid.as_str() <= last_failed));
        due
    }

    fn due(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.due.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Preparer {
    /// Every instance runs this for its own prepares. The owner adds what an earlier one may have left.
    pub async fn write_statuses(self: Arc<Self>) -> Infallible {
        let (mut has_warned, mut last_failed) = (false, String::new());
        loop {
            self.statuses.grown.notified().await;
            sleep(DELAY).await;
            let mut due = self.statuses.take_from_after(&last_failed);
            while let Some(uid) = due.pop_front() {
                match self.write_status(&uid).await {
                    Err(ClaimError::Unreachable(_)) => {
                        last_failed.clone_from(&uid);
                        self.statuses.add(due.into_iter().chain([uid]));
                        break;
                    }
                    Err(ClaimError::Refused(cause)) if !std::mem::replace(&mut has_warned, true) => {
                        tracing::warn!("cannot write the devices' UUIDs into claims' status: {cause}");
                    }
                    _ => {}
                }
            }
        }
    }

    async fn write_status(&self, uid: &str) -> Result<(), ClaimError> {
        let ledger = &self.files.ledger;
        let Ok(Some(record)) = ledger.read(uid) else { return Ok(()) };
        let Ok(claim) = ClaimRef::new(&record.namespace, &record.name, uid) else { return Ok(()) };
        // An entry may stand only once, and admin access may name a device a second time.
        let mut seen = BTreeSet::new();
        let devices = record
            .owned()
            .chain(&record.devices)
            .filter(|device| seen.insert((&device.name, &device.share_id)));
        let devices: Vec<_> = devices.filter_map(|device| self.status_of(device)).collect();
        if devices.is_empty() || ledger.is_ended(uid) {
            return Ok(());
        }
        sleep(BETWEEN_WRITES).await;
        self.claims.set_device_status(&claim, DRIVER_NAME, devices).await
    }

    fn status_of(&self, device: &HeldDevice) -> Option<AllocatedDeviceStatus> {
        let mut data = json!({"uuid": device.own_uuid()?});
        if device.partition.is_some() {
            data["parentUUID"] = device.uuid.clone().into();
        }
        Some(AllocatedDeviceStatus {
            driver: DRIVER_NAME.into(),
            pool: self.node_name.clone(),
            device: device.name.clone(),
            share_id: device.share_id.clone(),
            data: Some(RawExtension(data)),
            ..Default::default()
        })
    }
}
