//! Prepare. The kubelet's retry takes a minute, so what may pass in seconds is waited for inside the call.

use std::sync::Arc;
use std::time::Duration;

use kubelet_plugin::{Allocation, ClaimError, ClaimRef, PreparedDevice};
use tokio::time::{Instant, sleep};

use super::locks::Lock;
use super::plan::Planner;
use super::{Error, Preparer, Record, StateError};
use crate::node::NodeSnapshot;
use crate::specs;

const RETRY: Duration = Duration::from_millis(50);
/// Asking whether a holder is gone takes a look at every process.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

impl Preparer {
    pub async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Error> {
        let deadline = Instant::now() + self.device_wait_time;
        if let Some(check) = &self.cdi_check {
            check.refusal().await.map_or(Ok(()), |fix| Err(Error::CdiIsOff(fix)))?;
        }
        // Before the API read, so that an unprepare can't slip in and be undone.
        let lock = Arc::new(self.files.ledger.lock_claim(&claim.uid).await?);
        while self.files.ledger.is_ended(&claim.uid) {
            match self.release(&lock, &claim.uid).await {
                Ok(()) => break,
                Err(cause) if Instant::now() >= deadline => return Err(Error::StillReleasing(cause.into())),
                Err(_) => sleep(RECLAIM_INTERVAL).await,
            }
        }
        tokio::select! {
            biased;
            outcome = self.retry_until(claim, &lock, deadline) => outcome,
            () = self.ended(&claim.uid) => Err(StateError::Ended.into()),
        }
    }

    async fn ended(&self, uid: &str) {
        loop {
            sleep(RETRY).await;
            if self.files.ledger.is_ended(uid) {
                return;
            }
        }
    }

    async fn retry_until(
        &self,
        claim: &ClaimRef,
        lock: &Arc<Lock>,
        deadline: Instant,
    ) -> Result<Vec<PreparedDevice>, Error> {
        // Where the API server is unreachable, that is not always the end.
        let allocation = match self.claims.allocation(claim).await {
            Err(ClaimError::Unreachable(cause)) => Err(cause),
            other => Ok(other?),
        };
        let mut next_reclaim = Instant::now();
        loop {
            let outcome = self.attempt(claim, &allocation, lock, deadline).await;
            match &outcome {
                Err(Error::State(StateError::Held { holder_uid, .. })) if Instant::now() >= next_reclaim => {
                    if self.reclaim(holder_uid).await {
                        continue;
                    }
                    next_reclaim = Instant::now() + RECLAIM_INTERVAL;
                }
                Err(Error::State(StateError::Held { .. }) | Error::Unusable(_)) => {}
                _ => return outcome,
            }
            if Instant::now() >= deadline {
                return outcome;
            }
            sleep(RETRY).await;
        }
    }

    async fn attempt(
        &self,
        claim: &ClaimRef,
        allocation: &Result<Allocation, String>,
        lock: &Arc<Lock>,
        deadline: Instant,
    ) -> Result<Vec<PreparedDevice>, Error> {
        let node = self.node().await?;
        node.check_has_cuda().map_err(|cause| Error::Unavailable(cause.to_string()))?;
        let mut record = self.plan(claim, allocation, &node)?;
        self.check_devices(&record, &node).await?;
        if record.channels().next().is_some() {
            // First, since asking for the fabric starts NVML, and a held channel is tried many times.
            let planned = record.clone();
            self.change(lock, move |files| files.ledger.lock_if_free(&planned).map(drop)).await?;
            self.resolve_channels(&mut record, &node).await?;
        }
        let prepared = record.devices.iter().map(|device| PreparedDevice {
            request: device.request.clone(),
            pool: device.pool(&self.node_name).into(),
            device: device.name.clone(),
            cdi_ids: specs::claim::cdi_ids(&record, device),
            share_id: device.share_id.clone(),
        });
        let (prepared, daemons) =
            (prepared.collect(), Vec::from_iter(record.daemons().into_keys().map(String::from)));
        self.change(lock, move |files| files.prepare(record, &node)).await?;
        self.files.wait_for_daemons(&daemons, deadline).await.map_err(StateError::from)?;
        self.statuses.add([claim.uid.clone()]);
        Ok(prepared)
    }

    fn plan(
        &self,
        claim: &ClaimRef,
        allocation: &Result<Allocation, String>,
        node: &NodeSnapshot,
    ) -> Result<Record, Error> {
        let earlier = self.files.repaired_record(&claim.uid)?.filter(|record| !record.salvaged);
        let boot_id = self.files.boot_id();
        let planner = Planner {
            node_name: &self.node_name,
            boot_id: &boot_id,
            catalogue: node.catalogue(),
            sharing: &self.sharing,
            on_demand: self.on_demand,
        };
        Ok(match (allocation, earlier) {
            (Ok(allocation), earlier) => planner.plan(claim, allocation, earlier)?,
            // What this boot has prepared already does not depend on the API server.
            (Err(_), Some(earlier)) if earlier.boot_id == boot_id => planner.renew(earlier)?,
            (Err(cause), _) => return Err(ClaimError::Unreachable(cause.clone()).into()),
        })
    }
}
