//! Prepares a claim. The kubelet takes a minute to retry, so problems that may clear in seconds are retried in the
//! call.

use std::sync::Arc;
use std::time::Duration;

use kubelet_plugin::{Allocation, ClaimError, ClaimRef, PreparedDevice};
use model::devices::{Catalogue, is_on, is_vfio};
use model::plan::{Draft, Planner};
use model::record::Record;
use node::host::cri::CdiCheck;
use node::{NodeSnapshot, NodeState};
use store::Lock;
use tokio::time::{Instant, sleep};

use crate::checks::check_devices;
use crate::claim_spec::cdi_ids;
use crate::context::Context;
use crate::effects::{EFFECTS, Readiness};
use crate::error::{Error, Unusable};
use crate::release::{reclaim, release};
use crate::status::StatusWriter;
use crate::steps;

const RETRY: Duration = Duration::from_millis(50);
/// How often to check whether a conflicting claim is gone. Each check may ask the API server.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);
const READINESS_POLL: Duration = Duration::from_millis(20);
/// How long an effect may take to start, even past the prepare's deadline.
const START_LIMIT: Duration = Duration::from_secs(25);

pub struct Preparer {
    pub context: Arc<Context>,
    /// How long a prepare waits for a device that is held or unhealthy.
    pub device_wait_time: Duration,
    /// `None` if the operator has turned the check off.
    pub cdi_check: Option<Arc<CdiCheck>>,
    pub statuses: Arc<StatusWriter>,
}

impl Preparer {
    pub async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Error> {
        let (deadline, store) = (Instant::now() + self.device_wait_time, &self.context.store);
        if let Some(check) = &self.cdi_check {
            check.refusal().await.map_or(Ok(()), |fix| Err(Error::CdiIsOff(fix)))?;
        }
        // Lock before reading the claim from the API server, or this prepare could reverse an unprepare in between.
        let lock = Arc::new(store.locks.claim(&claim.uid).await?);
        while store.pending_releases.contains(&claim.uid) {
            match release(&self.context, &lock, &claim.uid).await {
                Ok(()) => break,
                Err(cause) if Instant::now() >= deadline => return Err(Error::StillReleasing(cause.into())),
                Err(_) => sleep(RECLAIM_INTERVAL).await,
            }
        }
        tokio::select! {
            biased;
            outcome = self.retry_until(claim, &lock, deadline) => outcome,
            () = self.unprepared(&claim.uid) => Err(Error::Unprepared),
        }
    }

    /// Returns when an unprepare of the claim has begun.
    async fn unprepared(&self, uid: &str) {
        loop {
            sleep(RETRY).await;
            if self.context.store.pending_releases.contains(uid) {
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
        // Tolerate an unreachable API server: a claim that was already prepared in this boot does not need it.
        let allocation = match self.context.claims.allocation(claim).await {
            Err(ClaimError::Unreachable(cause)) => Err(cause),
            other => Ok(other?),
        };
        let mut next_reclaim = Instant::now();
        loop {
            let outcome = self.attempt(claim, &allocation, lock, deadline).await;
            match &outcome {
                Err(Error::Store(store::Error::Held { holder_uid, .. }))
                    if Instant::now() >= next_reclaim =>
                {
                    if reclaim(&self.context, holder_uid).await {
                        continue;
                    }
                    next_reclaim = Instant::now() + RECLAIM_INTERVAL;
                }
                Err(Error::Store(store::Error::Held { .. }) | Error::Unusable(_)) => {}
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
        let context = &self.context;
        let (mut record, node) = match context.node().await {
            Ok(node) => (self.plan_with_driver(claim, allocation, &node)?, Some(node)),
            // VFIO needs no NVIDIA driver.
            Err(_)
                if self.is_only_vfio(claim, allocation)
                    && matches!(*context.states.borrow(), NodeState::Unavailable(_)) =>
            {
                (self.plan(claim, allocation, Catalogue::default())?, None)
            }
            Err(cause) => return Err(cause),
        };
        check_devices(context, &record, node.as_ref()).await?;
        let record = context
            .change(lock, move |context| steps::prepare(context, &mut record, node.as_ref()).map(|()| record))
            .await?;
        self.wait_until_ready(&record, deadline).await?;
        self.statuses.add([claim.uid.clone()]);
        let prepared = record.devices.iter().map(|device| PreparedDevice {
            request: device.request.clone(),
            pool: device.pool(&context.node_name).into(),
            device: device.name.clone(),
            cdi_ids: cdi_ids(context.store.driver, &record, device),
            share_id: device.share_id.clone(),
        });
        Ok(prepared.collect())
    }

    fn is_only_vfio(&self, claim: &ClaimRef, allocation: &Result<Allocation, String>) -> bool {
        let store = &self.context.store;
        match allocation {
            Ok(allocation) => {
                store.driver.results_in(&allocation.devices).all(|result| is_vfio(&result.device))
            }
            Err(_) => {
                store.claims.read(&claim.uid).ok().flatten().is_some_and(|record| record.is_only_vfio())
            }
        }
    }

    fn plan_with_driver(
        &self,
        claim: &ClaimRef,
        allocation: &Result<Allocation, String>,
        node: &NodeSnapshot,
    ) -> Result<Record, Error> {
        if !self.is_only_vfio(claim, allocation) {
            node.check_has_cuda().map_err(|cause| Error::Unavailable(cause.to_string()))?;
        }
        self.plan(claim, allocation, node.catalogue()).map_err(|error| match error {
            // A scan in the middle of a reset lacks the GPU's partitions, which are about to be restored.
            Error::Refused(_) if let Some(gpu) = gpu_in_reset(&self.context, allocation, node) => {
                Unusable::NotNow(gpu, "its GPU is being reset".into()).into()
            }
            other => other,
        })
    }

    fn plan(
        &self,
        claim: &ClaimRef,
        allocation: &Result<Allocation, String>,
        catalogue: Catalogue<'_>,
    ) -> Result<Record, Error> {
        let (context, boot_id, bus) = (&*self.context, self.context.boot_id(), self.context.bus());
        let earlier = steps::repaired_record(context, &claim.uid)?.filter(|record| !record.salvaged);
        let planner = Planner {
            driver: context.store.driver,
            node_name: &context.node_name,
            boot_id: &boot_id,
            catalogue: Catalogue { bus: &bus, ..catalogue },
            on_demand: context.policy.on_demand,
        };
        let plan_effects =
            |draft: &mut Draft<'_>| EFFECTS.iter().try_for_each(|effect| effect.plan(context, draft));
        match (allocation, earlier) {
            (Ok(allocation), earlier) => planner.plan(claim, allocation, earlier, plan_effects),
            (Err(_), Some(earlier)) if earlier.boot_id == boot_id => Ok(planner.renew(earlier)?),
            (Err(cause), _) => Err(ClaimError::Unreachable(cause.clone()).into()),
        }
    }

    async fn wait_until_ready(&self, record: &Record, deadline: Instant) -> Result<(), Error> {
        let start_deadline = deadline.max(Instant::now() + START_LIMIT);
        for effect in EFFECTS {
            loop {
                match effect.readiness(&self.context, record)? {
                    Readiness::Ready => break,
                    Readiness::Failing(cause) if Instant::now() >= deadline => return Err(cause),
                    Readiness::Starting(cause) if Instant::now() >= start_deadline => return Err(cause),
                    _ => sleep(READINESS_POLL).await,
                }
            }
        }
        Ok(())
    }
}

/// The first of a claim's devices whose GPU is being reset.
fn gpu_in_reset(
    context: &Context,
    allocation: &Result<Allocation, String>,
    node: &NodeSnapshot,
) -> Option<String> {
    let is_in_reset = |name: &str| {
        node.known_gpus()
            .any(|gpu| is_on(name, gpu) && context.is_in_reset(&gpu.uuid, Some(node)).unwrap_or(false))
    };
    let mut results = context.store.driver.results_in(&allocation.as_ref().ok()?.devices);
    results.find(|result| is_in_reset(&result.device)).map(|result| result.device.clone())
}
