//! Background work that no kubelet call triggers: finishing pending releases, and finding damaged or abandoned claims.
//!
//! Only the plugin instance that owns the node runs these two tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use node::NodeState;
use process::{Fatal, supervisor};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::context::Context;
use crate::effects::EFFECTS;
use crate::error::Error;
use crate::release::{finish_release, release_if_abandoned};
use crate::status::StatusWriter;
use crate::steps;

const RELEASE_RETRY: Duration = Duration::from_secs(2);
const MAX_REPORTED_CAUSES: usize = 8;
/// How often to check for pending releases that the other plugin pod of a rollout has left.
const PEER_POLL: Duration = Duration::from_secs(10);
/// A prepare does not wait for this sweep: it immediately checks whether a conflicting claim can be released.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

pub async fn finish_releases(context: &Arc<Context>) -> Result<Infallible, Fatal> {
    let mut changes = context.store.changes.subscribe();
    let mut reported = BTreeMap::<String, Arc<Mutex<BTreeSet<String>>>>::new();
    loop {
        let pending = context.store.pending_releases.uids().unwrap_or_else(|error| {
            tracing::warn!("cannot list the pending releases: {error}");
            Vec::new()
        });
        reported.retain(|uid, _| pending.contains(uid));
        if pending.is_empty() {
            let _ = timeout(PEER_POLL, changes.changed()).await;
            continue;
        }
        // Each release gets its own task, so a hung GPU delays no other. The claim's lock keeps tasks from piling up.
        for uid in pending {
            let causes = reported.entry(uid.clone()).or_default().clone();
            supervisor::spawn("a release", retry_release(context.clone(), uid, causes));
        }
        sleep(RELEASE_RETRY).await;
    }
}

/// The unprepare has reported only its own cause, which may be just a timeout. `causes` has those reported here.
async fn retry_release(context: Arc<Context>, uid: String, causes: Arc<Mutex<BTreeSet<String>>>) {
    let Some(Err(error)) = finish_release(&context, &uid).await else { return };
    let mut causes = causes.lock().await;
    if !matches!(error, Error::StillRunning(_))
        && causes.len() < MAX_REPORTED_CAUSES
        && causes.insert(error.to_string())
    {
        context
            .events
            .warn("UndoPending", &format!("the release of the claim with UID {uid} still fails: {error}"));
    }
}

pub async fn sweep_regularly(context: &Arc<Context>, statuses: &StatusWriter) -> Result<Infallible, Fatal> {
    let _ = context.node().await;
    let mut driver_load = None;
    loop {
        let was_ready = context.states.borrow().ready().is_some();
        // Write all statuses at start-up, in case an earlier plugin left one unwritten, and after a driver reload,
        // which gives partitions new UUIDs.
        let now = Some(context.kernel.driver_load());
        if std::mem::replace(&mut driver_load, now) != driver_load {
            statuses.add(context.store.claims.uids().unwrap_or_default());
        }
        for error in
            [sweep_claims(context).await, sweep_effects(context).await].into_iter().filter_map(Result::err)
        {
            tracing::warn!("cannot check the claims: {error}");
        }
        let _ = timeout(SWEEP_INTERVAL, return_of_the_driver(context, was_ready)).await;
    }
}

/// A GPU that came back from VFIO while the node had no usable driver stays withheld until the next sweep.
async fn return_of_the_driver(context: &Context, was_ready: bool) {
    let (mut states, is_ready) = (context.states.clone(), |state: &NodeState| state.ready().is_some());
    let was_away = !was_ready || states.wait_for(|state| !is_ready(state)).await.is_ok();
    if !was_away || states.wait_for(is_ready).await.is_err() {
        std::future::pending().await
    }
}

async fn sweep_claims(context: &Arc<Context>) -> Result<(), Fatal> {
    let (own, state) = (context.clone(), context.states.borrow().clone());
    let restore_claims = move || -> Result<_, Error> {
        own.store.claims.remove_leftovers().unwrap_or_else(|error| tracing::warn!("{error}"));
        let uids = own.store.claims.uids()?;
        for error in uids.iter().filter_map(|uid| steps::restore(&own, uid, state.ready()).err()) {
            tracing::warn!("{error}");
        }
        Ok(uids)
    };
    let uids = spawn_blocking(restore_claims).await??;
    if !uids.is_empty()
        && let Some(pods) = context.containers.running_pods().await
    {
        for uid in uids {
            release_if_abandoned(context, &uid, &pods).await;
            tokio::task::yield_now().await;
        }
    }
    Ok(context.store.takeover.conclude()?)
}

/// One effect's failure does not keep the other effects from being swept.
async fn sweep_effects(context: &Arc<Context>) -> Result<(), Fatal> {
    let (own, state) = (context.clone(), context.states.borrow().clone());
    let sweep = move || {
        EFFECTS.iter().rev().map(|effect| effect.sweep(&own, state.ready())).fold(Ok(()), Result::and)
    };
    Ok(spawn_blocking(sweep).await??)
}
