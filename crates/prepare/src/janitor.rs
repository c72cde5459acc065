//! Background work that no kubelet call triggers: finishing pending releases, and finding damaged or abandoned claims.
//!
//! Only the plugin instance that owns the node runs these two tasks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use process::{Fatal, supervisor};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::context::Context;
use crate::effects::EFFECTS;
use crate::error::Error;
use crate::release::{finish_release, release_if_abandoned};
use crate::status::StatusWriter;
use crate::steps;

const RELEASE_RETRY: Duration = Duration::from_secs(2);
/// How often to check for pending releases that the other plugin pod of a rollout has left.
const PEER_POLL: Duration = Duration::from_secs(10);
/// A prepare does not wait for this sweep: it immediately checks whether a conflicting claim can be released.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

pub async fn finish_releases(context: &Arc<Context>) -> Result<Infallible, Fatal> {
    let mut changes = context.store.changes.subscribe();
    loop {
        let pending = context.store.pending_releases.uids().unwrap_or_default();
        if pending.is_empty() {
            let _ = timeout(PEER_POLL, changes.changed()).await;
            continue;
        }
        // Each release gets its own task, so a hung GPU delays no other. The claim's lock keeps tasks from piling up.
        for uid in pending {
            let context = context.clone();
            supervisor::spawn("a release", async move { finish_release(&context, &uid).await });
        }
        sleep(RELEASE_RETRY).await;
    }
}

pub async fn sweep_regularly(context: &Arc<Context>, statuses: &StatusWriter) -> Result<Infallible, Fatal> {
    let _ = context.node().await;
    let mut driver_load = None;
    loop {
        // Write all statuses at start-up, in case an earlier plugin left one unwritten, and after a driver reload,
        // which gives partitions new UUIDs.
        let now = Some(context.kernel.driver_load());
        if std::mem::replace(&mut driver_load, now) != driver_load {
            statuses.add(context.store.claims.uids().unwrap_or_default());
        }
        if let Err(error) = sweep(context).await {
            tracing::warn!("cannot check the claims: {error}");
        }
        sleep(SWEEP_INTERVAL).await;
    }
}

async fn sweep(context: &Arc<Context>) -> Result<(), Fatal> {
    let (own, state) = (context.clone(), context.states.borrow().clone());
    let restore_claims = move || -> Result<_, Error> {
        own.store.claims.remove_leftovers()?;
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
    context.store.takeover.conclude()?;

    // One effect's failure must not keep the other effects from being swept.
    let (own, state) = (context.clone(), context.states.borrow().clone());
    let sweep_effects = move || {
        EFFECTS.iter().rev().map(|effect| effect.sweep(&own, state.ready())).fold(Ok(()), Result::and)
    };
    Ok(spawn_blocking(sweep_effects).await??)
}
