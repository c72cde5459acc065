//! Writes each prepared device's UUID and usage into its claim's status, in the background so that prepare does not wait.

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use kubelet_plugin::{ClaimError, ClaimRef, DeviceStatus};
use model::record::HeldDevice;
use model::usage::DeviceUsage;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::context::Context;

/// The delay keeps the write from competing with the pod's start, and saves it for a claim that is released at once.
const DELAY: Duration = Duration::from_secs(1);
const BETWEEN_WRITES: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Each kind of warning is logged once, separately, so that an outage does not hide a later refusal.
struct Warnings {
    outage: Once,
    refusal: Once,
}

pub struct StatusWriter {
    context: Arc<Context>,
    /// The UIDs of the claims whose status may be out of date.
    due: Mutex<BTreeSet<String>>,
    grown: Notify,
}

impl StatusWriter {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, due: Mutex::default(), grown: Notify::new() }
    }

    pub fn add(&self, uids: impl IntoIterator<Item = String>) {
        self.due().extend(uids);
        self.grown.notify_one();
    }

    /// Takes the due claims, starting after the one that failed last, so that one claim can't block the rest.
    fn take_from_after(&self, last_failed: &str) -> VecDeque<String> {
        let mut due = VecDeque::from_iter(std::mem::take(&mut *self.due()));
        due.rotate_left(due.partition_point(|uid| uid.as_str() <= last_failed));
        due
    }

    fn due(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.due.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes statuses as they become due. Every plugin instance runs this for its own prepares. The instance that owns
    /// the node also queues the claims that an earlier instance may have left unwritten.
    pub async fn run(self: Arc<Self>) -> Infallible {
        let warnings = Warnings { outage: Once::new(), refusal: Once::new() };
        loop {
            self.grown.notified().await;
            let pauses = ExponentialBuilder::new().with_min_delay(DELAY).with_max_delay(LONGEST_PAUSE);
            let (mut pauses, mut last_failed) = (pauses.without_max_times().build(), String::new());
            while let Err(uid) = self.write_due_statuses(&last_failed, &warnings).await {
                // A new claim cuts the pause short.
                let _ = timeout(pauses.next().unwrap_or(LONGEST_PAUSE), self.grown.notified()).await;
                last_failed = uid;
            }
        }
    }

    /// Writes the due statuses. If the API server is unreachable, stops and returns the UID of the claim that failed.
    async fn write_due_statuses(&self, last_failed: &str, warnings: &Warnings) -> Result<(), String> {
        sleep(DELAY).await;
        let warn = |once: &Once, cause| {
            once.call_once(|| tracing::warn!("cannot write the devices' UUIDs into claims' status: {cause}"))
        };
        let mut due = self.take_from_after(last_failed);
        while let Some(uid) = due.pop_front() {
            match self.write_status(&uid).await {
                Err(ClaimError::Unreachable(cause)) => {
                    warn(&warnings.outage, cause);
                    self.due().extend(due.into_iter().chain([uid.clone()]));
                    return Err(uid);
                }
                Err(ClaimError::Refused(cause)) => warn(&warnings.refusal, cause),
                _ => {}
            }
        }
        Ok(())
    }

    async fn write_status(&self, uid: &str) -> Result<(), ClaimError> {
        let store = &self.context.store;
        let Ok(Some(record)) = store.claims.read(uid) else { return Ok(()) };
        let Ok(claim) = ClaimRef::new(&record.namespace, &record.name, uid) else { return Ok(()) };
        // The status may list a device only once, but admin access can put it in the record twice.
        let mut seen = BTreeSet::new();
        let devices = record
            .owned()
            .chain(&record.devices)
            .filter(|device| seen.insert((&device.name, &device.share_id)));
        let usages =
            store.usages.read().ok().flatten().and_then(|mut all| all.claims.remove(uid)).unwrap_or_default();
        let devices: Vec<_> =
            devices.filter_map(|device| self.status_of(device, usages.get(device.own_uuid()?))).collect();
        if devices.is_empty() || store.pending_releases.contains(uid) {
            return Ok(());
        }
        sleep(BETWEEN_WRITES).await;
        self.context.claims.set_device_status(&claim, store.driver.0, devices).await
    }

    fn status_of(&self, device: &HeldDevice, usage: Option<&DeviceUsage>) -> Option<DeviceStatus> {
        let mut data = json!({"uuid": device.own_uuid()?});
        if let Some(usage) = usage {
            data["memoryUsedMiB"] = usage.memory_mib.into();
            usage.idle_since.iter().for_each(|since| data["idleSince"] = json!(since));
        }
        if device.kind.partition().is_some() {
            data["parentUUID"] = device.uuid.clone().into();
        }
        Some(DeviceStatus {
            pool: self.context.node_name.clone(),
            device: device.name.clone(),
            share_id: device.share_id.clone(),
            data,
        })
    }
}
