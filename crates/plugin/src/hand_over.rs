//! Runs the hand-over checks in the background: after each release, while a device has leftovers, and on each sample.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use node::gpu_processes::lacks_host_pids;
use nvidia::GpuUsage;
use prepare::Context;
use process::Fatal;
use process::supervisor::spawn_thread;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// The pause after a failure of the store.
const RETRY: Duration = Duration::from_secs(10);
/// How long a GPU without processes needs no further check while its samples stay the same.
const IDLE_RECHECK: Duration = Duration::from_secs(60);

pub async fn run(
    context: &Arc<Context>,
    mut samples: watch::Receiver<Vec<GpuUsage>>,
) -> Result<Infallible, Fatal> {
    if lacks_host_pids(&context.containers) {
        let message = "the plugin is not in the host's PID namespace, so it can't see processes that are left on a GPU; set hostPID: true";
        context.events.warn("GpuUnwatched", message);
    }
    let (mut states, mut releases) = (context.states.clone(), context.store.hand_overs.subscribe());
    // Each GPU has one check at a time, on its own thread, so that a hung GPU delays no other. The value is when the
    // next check is due, or `None` while one is running.
    let (mut schedule, mut checks) = (BTreeMap::<String, Option<Instant>>::new(), FuturesUnordered::new());
    let (mut fresh, mut idle) = (Vec::<GpuUsage>::new(), BTreeMap::<String, (GpuUsage, Instant)>::new());
    loop {
        let node = states.borrow_and_update().shared();
        // A faulty GPU stays closed, and its check follows its recovery.
        let gpus = node.iter().flat_map(|node| node.inventory.gpus.iter().map(move |gpu| (node, gpu)));
        let gpus = Vec::from_iter(gpus.filter(|(_, gpu)| {
            context.faults.borrow().of(&gpu.uuid).all(|fault| fault.location.placement.is_some())
        }));
        schedule.retain(|_, due| due.is_none_or(|due| due > Instant::now()));
        for (node, gpu) in gpus {
            let is_known = |usage: &GpuUsage| {
                idle.get(&gpu.uuid).is_some_and(|(last, at)| last == usage && at.elapsed() < IDLE_RECHECK)
            };
            let sample = fresh.iter().find(|usage| usage.uuid == gpu.uuid && !is_known(usage)).cloned();
            if schedule.contains_key(&gpu.uuid)
                || sample.is_none() && !prepare::hand_over::is_due(context, node, gpu)
            {
                continue;
            }
            schedule.insert(gpu.uuid.clone(), None);
            let is_idle = |usage: &&GpuUsage| {
                usage.processes.as_ref().is_some_and(Vec::is_empty)
                    && !prepare::hand_over::is_due(context, node, gpu)
            };
            match sample.as_ref().filter(is_idle) {
                Some(usage) => idle.insert(gpu.uuid.clone(), (usage.clone(), Instant::now())),
                None => idle.remove(&gpu.uuid),
            };
            let (context, node, gpu) = (context.clone(), node.clone(), gpu.clone());
            checks.push(spawn_thread("a hand-over check", move || {
                // A device plugin's pods have no claims, and its GPUs are withdrawn anyway.
                let is_busy = sample
                    .as_ref()
                    .is_some_and(|usage| usage.processes.as_ref().is_some_and(|all| !all.is_empty()));
                let sample =
                    sample.filter(|_| !is_busy || context.find_device_plugins().conflict(&gpu).is_none());
                let outcome = prepare::hand_over::follow_up(&context, &node, &gpu, sample.as_ref());
                (gpu.uuid, outcome)
            })?);
        }
        fresh.clear();
        let next = schedule.values().flatten().min().copied();
        tokio::select! {
            changed = states.changed() => changed.map(|()| idle.clear())?,
            changed = releases.changed() => changed?,
            Ok(()) = samples.changed() => fresh = samples.borrow_and_update().clone(),
            Some(finished) = checks.next() => {
                let (uuid, outcome) = finished?;
                let pause = outcome.inspect_err(|cause| tracing::warn!("cannot check {uuid}: {cause}")).unwrap_or(Some(RETRY));
                schedule.insert(uuid, Some(Instant::now() + pause.unwrap_or_default()));
            }
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
        }
    }
}
