//! Unprepares claims, and releases the abandoned claims that the kubelet will never unprepare.

use std::sync::Arc;
use std::time::Duration;

use kubelet_plugin::{ClaimError, ClaimRef};
use node::containers::{RunningPods, Usage};
use node::gpu_processes::Process;
use store::{Lock, Store};
use tokio::time::{sleep, timeout};

use crate::context::Context;
use crate::effects::{DriverNeed, EFFECTS};
use crate::error::Error;
use crate::steps;

/// After this long, unprepare returns so that the pod can finish terminating, and the undo continues in the background.
const UNDO_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a container runtime's helper process, which may briefly outlive the containers.
const LAST_PROCESS_GRACE: Duration = Duration::from_millis(500);
const LOCK_RETRY: Duration = Duration::from_millis(10);

/// Releases a claim. What can't be undone now becomes a pending release, so an unhealthy driver never blocks a pod's
/// termination.
pub async fn unprepare(context: &Arc<Context>, claim: &ClaimRef) -> Result<(), Error> {
    // Hold the lock until the release is deferred. Otherwise a prepare could run in between and then be undone.
    let mut lock = None;
    let released = async {
        let lock = lock.insert(interrupt(&context.store, &claim.uid).await?);
        match release(context, lock, &claim.uid).await {
            Err(Error::StillRunning(_)) => sleep(LAST_PROCESS_GRACE).await,
            outcome => return outcome,
        }
        release(context, lock, &claim.uid).await
    };
    let cause = match timeout(UNDO_TIMEOUT, released).await {
        Ok(Err(
            error @ (Error::Unavailable(_)
            | Error::StillRunning(_)
            | Error::Gpu(_)
            | Error::Daemon(_)
            | Error::Store(store::Error::UnknownHolder(..))),
        )) => error.to_string(),
        Ok(outcome) => return outcome,
        Err(_) => format!("that takes over {UNDO_TIMEOUT:?}"),
    };
    steps::defer_release(context, &claim.uid)?;
    let message = format!(
        "claim {claim} has ended, and its devices are unschedulable until they are restored: {cause}"
    );
    context.events.warn("UndoPending", &message);
    Ok(())
}

/// Takes the claim's lock. If a prepare holds the lock, adding a pending release makes that prepare give up.
async fn interrupt(store: &Store, uid: &str) -> Result<Arc<Lock>, store::Error> {
    loop {
        if let Some(lock) = store.locks.try_claim(uid)? {
            return Ok(Arc::new(lock));
        }
        store.pending_releases.add(uid)?;
        sleep(LOCK_RETRY).await;
    }
}

/// Undoes everything that was done for a claim, and removes its record.
pub async fn release(context: &Arc<Context>, lock: &Arc<Lock>, uid: &str) -> Result<(), Error> {
    // The claim may be one of the Go driver's, which get their records only in the first scan.
    if context.store.takeover.is_due()
        && let Err(cause) = context.node().await
        && context.store.takeover.is_due()
    {
        return Err(cause);
    }
    let uid = uid.to_owned();
    let Some(mut record) = steps::repaired_record(context, &uid)? else {
        return context.change(lock, move |context| steps::release(context, &uid, None, None)).await;
    };
    record.enter_boot(&context.boot_id());
    // After a forced deletion, the kubelet's own clean-up may unprepare while it is still stopping the pod.
    if context.containers.may_have_pods(&record)
        && let pods = context
            .containers
            .running_pods_of(&record)
            .await
            .ok_or_else(|| Error::StillRunning("the host's processes can't be listed".into()))?
        && pods.may_run(&record)
    {
        let cause = match pods.running_pod(&record) {
            Some(pod) => match context.containers.process_in(pod).await {
                Some(id) => Process::of(&context.containers, id).to_string(),
                None => format!("the cgroup of the pod with UID {pod} has a process"),
            },
            None => "the kubelet's state can't be read".into(),
        };
        // Record the claim's pods now, because the kubelet forgets them as soon as unprepare returns.
        let unrecorded = pods.unrecorded_pods(&record);
        if !unrecorded.is_empty() {
            record.pods.extend(unrecorded);
            let written = context.change(lock, move |context| Ok(context.store.claims.write(&record)?)).await;
            written.unwrap_or_else(|cause| tracing::warn!("cannot record the claim's pods: {cause}"));
        }
        return Err(Error::StillRunning(cause));
    }
    let need = EFFECTS.iter().map(|effect| effect.undo_needs(context, &record)).max().unwrap_or_default();
    if EFFECTS.iter().any(|effect| effect.needs_detach(context, &record)) {
        let leaving = record.clone();
        context.change(lock, move |context| steps::detach(context, &leaving)).await?;
    }
    let node = match need {
        DriverNeed::Required => Some(context.node().await?),
        DriverNeed::IfPresent => context.node().await.ok(),
        DriverNeed::None => None,
    };
    context.change(lock, move |context| steps::release(context, &uid, Some(record), node.as_deref())).await
}

/// Releases a conflicting claim if its release is pending or it is abandoned. Returns whether it was released.
pub async fn reclaim(context: &Arc<Context>, uid: &str) -> bool {
    if context.store.pending_releases.contains(uid) {
        return matches!(finish_release(context, uid).await, Some(Ok(())));
    }
    match context.containers.running_pods().await {
        Some(pods) => release_if_abandoned(context, uid, &pods).await,
        None => false,
    }
}

/// Retries a pending release. Returns `None` if the release is not pending, or is being tried already.
pub async fn finish_release(context: &Arc<Context>, uid: &str) -> Option<Result<(), Error>> {
    let lock = match context.store.locks.try_claim(uid) {
        Ok(lock) => lock?,
        Err(error) => return Some(Err(error.into())),
    };
    context.store.pending_releases.contains(uid).then_some(())?;
    let outcome = release(context, &Arc::new(lock), uid).await;
    Some(outcome.inspect(|()| tracing::info!(uid, "finished the release of a claim")))
}

/// Releases a claim if none of its containers run and the API server confirms that it is gone. Returns whether it did.
pub async fn release_if_abandoned(context: &Arc<Context>, uid: &str, pods: &RunningPods) -> bool {
    let store = &context.store;
    let Ok(Some(record)) = store.claims.read(uid) else { return false };
    let claim = match pods.usage(&record) {
        Usage::Possible => return false,
        Usage::Forgotten => None,
        Usage::Stopped(claim) => Some(claim),
    };
    let is_gone = async || match &claim {
        Some(claim) => match context.claims.allocation(claim).await {
            Ok(now) => !record.salvaged && !record.is_for(store.driver, &now.devices, &context.node_name),
            Err(ClaimError::Missing | ClaimError::Recreated(_) | ClaimError::Unallocated) => true,
            Err(ClaimError::Refused(_) | ClaimError::Unreachable(_)) => false,
        },
        None => true,
    };
    if !is_gone().await {
        return false;
    }
    // Repeat both checks under the lock: a prepare may have run in the meantime, and its pod may have started.
    let Ok(Some(lock)) = store.locks.try_claim(uid) else { return false };
    let is_same = store.claims.read(uid).is_ok_and(|now| now.as_ref() == Some(&record));
    let has_stopped = |pods: RunningPods| pods.usage(&record) != Usage::Possible;
    if !is_same
        || !is_gone().await
        || !context.containers.running_pods_of(&record).await.is_some_and(has_stopped)
    {
        return false;
    }
    let message =
        format!("claim {} is gone and its containers have stopped, so it is released", record.title());
    context.events.note("ClaimReleased", &message);
    steps::defer_release(context, uid).is_ok() && release(context, &Arc::new(lock), uid).await.is_ok()
}
