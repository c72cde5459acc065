//! Unprepare, and the release of claims for which the kubelet will never ask.

use std::sync::Arc;
use std::time::Duration;

use kubelet_plugin::{ClaimError, ClaimRef};
use tokio::time::{sleep, timeout};

use super::containers::{RunningPods, Usage};
use super::locks::Lock;
use super::{Error, Preparer, StateError};

/// After this long a pod is let go, and the undoing goes on without it.
const UNDO_TIMEOUT: Duration = Duration::from_secs(10);
/// A runtime's own helper may outlive the containers by a moment.
const LAST_PROCESS_GRACE: Duration = Duration::from_millis(500);
const LOCK_RETRY: Duration = Duration::from_millis(10);

impl Preparer {
    /// An unhealthy driver never keeps a pod terminating: what can't be undone now waits on disk.
    pub async fn unprepare(&self, claim: &ClaimRef) -> Result<(), Error> {
        // Kept until the release is deferred, or a prepare could slip in and be undone.
        let mut lock = None;
        let release = async {
            let lock = lock.insert(self.interrupt(&claim.uid).await?);
            match self.release(lock, &claim.uid).await {
                Err(Error::StillRunning) => sleep(LAST_PROCESS_GRACE).await,
                outcome => return outcome,
            }
            self.release(lock, &claim.uid).await
        };
        let cause = match timeout(UNDO_TIMEOUT, release).await {
            Ok(Err(
                error @ (Error::Unavailable(_)
                | Error::StillRunning
                | Error::State(
                    StateError::Mig(..)
                    | StateError::Setting(..)
                    | StateError::Mps(_)
                    | StateError::UnknownHolder(..),
                )),
            )) => error.to_string(),
            Ok(outcome) => return outcome,
            Err(_) => format!("that takes over {UNDO_TIMEOUT:?}"),
        };
        self.files.defer_release(&claim.uid)?;
        let message = format!(
            "claim {claim} has ended, and its devices are unschedulable until they are restored: {cause}"
        );
        self.files.events.warn("UndoPending", &message);
        Ok(())
    }

    /// Takes the claim's lock, and has a prepare that holds it give up.
    async fn interrupt(&self, uid: &str) -> Result<Arc<Lock>, StateError> {
        loop {
            if let Some(lock) = self.files.ledger.try_lock_claim(uid)? {
                return Ok(Arc::new(lock));
            }
            self.files.ledger.mark_ended(uid)?;
            sleep(LOCK_RETRY).await;
        }
    }

    /// Undoes all that was done for a claim, and forgets it.
    pub(super) async fn release(&self, lock: &Arc<Lock>, uid: &str) -> Result<(), Error> {
        // The claim may be the Go driver's, which a look at the GPUs turns into a record.
        if self.files.ledger.awaits_takeover() {
            self.node().await?;
        }
        let (uid, files) = (uid.to_owned(), &self.files);
        let Some(mut record) = files.repaired_record(&uid)? else {
            return self.change(lock, move |files| files.release(&uid, None, None)).await;
        };
        record.enter_boot(&files.boot_id());
        // After a forced deletion, the kubelet's own clean-up may unprepare while it is still stopping the pod.
        if self.containers.may_have_pods(&record)
            && let running_pods = self.running_pods().await.ok_or(Error::StillRunning)?
            && running_pods.may_run(&record)
        {
            // The kubelet forgets the claim's pods as soon as its unprepare has returned.
            let unrecorded = running_pods.unrecorded_pods(&record);
            if !unrecorded.is_empty() {
                record.pods.extend(unrecorded);
                let written = self.change(lock, move |files| files.ledger.write(&record)).await;
                written.unwrap_or_else(|cause| tracing::warn!("cannot record the claim's pods: {cause}"));
            }
            return Err(Error::StillRunning);
        }
        // Before the driver is needed: in maintenance, a daemon would keep the module from being unloaded.
        let has_settings = files.gpus_with_earlier_settings(&record).next().is_some();
        if has_settings || !record.daemons().is_empty() {
            let leaving = record.clone();
            self.change(lock, move |files| files.leave(&leaving)).await?;
        }
        let node = match record.on_demand().is_empty() {
            _ if has_settings || record.has_something_to_undo() => Some(self.node().await?),
            // Without a driver, a MIG mode that we switched on is left for the janitor.
            false => self.node().await.ok(),
            true => None,
        };
        self.change(lock, move |files| files.release(&uid, Some(record), node.as_deref())).await
    }

    /// Releases another claim, if it has ended or is abandoned. Returns whether it did.
    pub(super) async fn reclaim(&self, uid: &str) -> bool {
        if self.files.ledger.is_ended(uid) {
            return self.finish_release(uid).await;
        }
        match self.running_pods().await {
            Some(running_pods) => self.release_if_abandoned(uid, &running_pods).await,
            None => false,
        }
    }

    /// Another try at what an unprepare had to leave.
    pub(super) async fn finish_release(&self, uid: &str) -> bool {
        let Ok(Some(lock)) = self.files.ledger.try_lock_claim(uid) else { return false };
        if !self.files.is_still_ended(uid) {
            return false;
        }
        let outcome = self.release(&Arc::new(lock), uid).await;
        match &outcome {
            Ok(()) => tracing::info!(uid, "finished the release of a claim"),
            Err(cause) => tracing::debug!(uid, "cannot yet finish the release of a claim: {cause}"),
        }
        outcome.is_ok()
    }

    /// Whether a claim may still be in use here, also one of the Go driver's that could not be taken over.
    pub fn may_hold(&self, uid: &str) -> bool {
        let ledger = &self.files.ledger;
        ledger.awaits_takeover() || ledger.has(uid) || self.containers.kubelet_may_know(uid)
    }

    pub(super) async fn running_pods(&self) -> Option<RunningPods> {
        let containers = self.containers.clone();
        let running_pods = tokio::task::spawn_blocking(move || containers.running_pods()).await.ok()?;
        running_pods.inspect_err(|cause| tracing::warn!("cannot list the host's processes: {cause}")).ok()
    }

    /// Abandoned means that no container runs, and that the API server itself says that the claim is gone.
    pub(super) async fn release_if_abandoned(&self, uid: &str, running_pods: &RunningPods) -> bool {
        let ledger = &self.files.ledger;
        let Ok(Some(record)) = ledger.read(uid) else { return false };
        let claim = match running_pods.usage(&record) {
            Usage::Possible => return false,
            Usage::Forgotten => None,
            Usage::Stopped(claim) => Some(claim),
        };
        let is_gone = async || match &claim {
            Some(claim) => match self.claims.allocation(claim).await {
                Ok(allocation) => !record.salvaged && !record.is_for(&allocation.devices, &self.node_name),
                Err(ClaimError::Missing | ClaimError::Recreated(_) | ClaimError::Unallocated) => true,
                Err(ClaimError::Refused(_) | ClaimError::Unreachable(_)) => false,
            },
            None => true,
        };
        if !is_gone().await {
            return false;
        }
        // Both again, under the lock: a prepare may have come meanwhile, and its pod may have started.
        let Ok(Some(lock)) = ledger.try_lock_claim(uid) else { return false };
        let is_same = ledger.read(uid).is_ok_and(|now| now.as_ref() == Some(&record));
        let has_stopped = |running_pods: RunningPods| running_pods.usage(&record) != Usage::Possible;
        if !is_same || !is_gone().await || !self.running_pods().await.is_some_and(has_stopped) {
            return false;
        }
        let message =
            format!("claim {} is gone and its containers have stopped, so it is released", record.title());
        self.files.events.note("ClaimReleased", &message);
        self.files.defer_release(uid).is_ok() && self.release(&Arc::new(lock), uid).await.is_ok()
    }
}
