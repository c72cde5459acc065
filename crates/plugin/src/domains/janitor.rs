//! Removes what ended claims have left, and writes lost CDI specs again.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use kubelet_plugin::ClaimError;
use model::LogOnce;
use model::domains::DomainClaim;
use model::record::Record;
use node::containers::Usage;
use process::Fatal;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::context::Context;
use super::go_driver;

const INTERVAL: Duration = Duration::from_secs(30);
/// The interval while an ended claim's containers are still stopping, or the Go driver's claims remain.
const QUICK_INTERVAL: Duration = Duration::from_secs(2);
/// A container gets this long to stop before the controller is told, which is shorter than a channel's quarantine.
const REPORT_DELAY: Duration = Duration::from_secs(5);

pub async fn run(
    context: &Context,
    lingering: watch::Sender<Option<BTreeSet<u32>>>,
) -> Result<Infallible, Fatal> {
    let (mut logged, mut states, mut clear_at) =
        (LogOnce::default(), context.states.clone(), None::<Instant>);
    loop {
        let (mut errors, mut channels) = (Vec::new(), BTreeSet::new());
        let go_claims = context.go_claims().uids().unwrap_or_default();
        let uids = context.settings.claims.uids().unwrap_or_else(|error| {
            errors.push(error.to_string());
            Vec::new()
        });
        for uid in uids.iter().chain(&go_claims) {
            match sweep(context, uid).await {
                Ok(ended) => {
                    channels.extend(ended.iter().flat_map(|claim| claim.own_channels()).map(|(_, own)| own))
                }
                Err(error) => errors.push(format!("claim {uid}: {error}")),
            }
        }
        if !errors.is_empty() {
            channels.extend(lingering.borrow().iter().flatten());
        }
        let has_go_work = go_driver::finish_takeover(context).await.unwrap_or_else(|error| {
            errors.push(error.to_string());
            true
        });
        errors.extend(remove_old_volumes(context).err().map(|error| error.to_string()));
        let is_busy = has_go_work || !channels.is_empty();
        if channels.is_empty() {
            clear_at = None;
        }
        let is_due =
            channels.is_empty() || clear_at.get_or_insert_with(Instant::now).elapsed() >= REPORT_DELAY;
        if is_due || lingering.borrow().is_none() {
            lingering.send_replace(Some(channels));
        }
        logged.new_messages(errors).for_each(|error| tracing::warn!("cannot clean up: {error}"));
        tokio::select! {
            () = sleep(if is_busy { QUICK_INTERVAL } else { INTERVAL }) => {}
            () = context.leftovers.notified() => {}
            changed = states.changed() => changed?,
        }
    }
}

/// Returns the claim's record if the claim has ended, but its containers may still run.
async fn sweep(context: &Context, uid: &str) -> Result<Option<DomainClaim>, Fatal> {
    let claims = &context.settings.claims;
    let (file, node) = (claims.record(uid), context.states.borrow().shared());
    let record = claims.read(uid)?;
    let has_ended = record.as_ref().is_some_and(|record| record.has_ended);
    // The checks may wait for the API server, so the lock is taken only after them.
    let lock_if_unchanged = || {
        claims
            .locks
            .try_claim(uid)
            .map(|lock| lock.filter(|_| claims.read(uid).is_ok_and(|now| now == record)))
    };
    let live = record.as_ref().filter(|record| !has_ended && record.boot_id == context.boot_id());
    if let (Some(live), Some(node), Some(_lock)) = (live, node, lock_if_unchanged()?) {
        context.write_spec(live, &node)?;
    }
    if !has_ended && context.containers.kubelet_may_know(uid) {
        return Ok(None);
    }
    let identity = record.as_ref().map_or_else(|| Record::new(uid, "", Vec::new()), DomainClaim::identity);
    let is_gone = match context
        .containers
        .running_pods_of(&identity)
        .await
        .map_or(Usage::Possible, |pods| pods.usage(&identity))
    {
        Usage::Possible => false,
        Usage::Forgotten => true,
        Usage::Stopped(_) if has_ended => true,
        Usage::Stopped(claim) => matches!(
            context.claims.allocation(&claim).await,
            Err(ClaimError::Missing | ClaimError::Recreated(_) | ClaimError::Unallocated)
        ),
    };
    if is_gone && let Some(_lock) = lock_if_unchanged()? {
        context.remove_spec(uid)?;
        file.remove()?;
    }
    Ok(record.filter(|_| has_ended && !is_gone))
}

/// For a node without the GPU plugin, which otherwise does this. A volume that a process uses is never removed.
fn remove_old_volumes(context: &Context) -> Result<(), Fatal> {
    let settings = &context.settings;
    let node =
        context.states.borrow().shared().filter(|_| !settings.gpu_store.directory.join("claims").exists());
    let Some(node) = node else { return Ok(()) };
    let volumes = driver_volume::Store::open(settings.volume_root.join(node::VOLUMES))?;
    for name in volumes.names()?.into_iter().filter(|name| name != node.volume.name()) {
        volumes.remove(&name)?;
    }
    Ok(())
}
