//! Keeps the plan up to date. While every GPU is healthy, it wakes only for a scan or a change of the Node.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use model::LogOnce;
use process::Fatal;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::shared::Repairer;
use super::{dcgm, node_writer, planner};

const POLL: Duration = Duration::from_secs(1);
const WRITE_RETRY: Duration = Duration::from_secs(10);

/// Withdraws the GPUs whose reset was interrupted, before the first pool is published.
pub async fn withdraw_interrupted(repairer: &Arc<Repairer>) -> Result<(), Fatal> {
    let (own, gpus) = (repairer.clone(), repairer.context.store.repairs.gpus()?);
    let is_interrupted =
        move |gpu: &String| own.context.store.repairs.get(gpu).is_ok_and(|repair| repair.restore.is_some());
    let withdrawn = spawn_blocking(move || gpus.into_iter().filter(is_interrupted).collect()).await?;
    repairer.plan.send_modify(|plan| plan.withdrawn = withdrawn);
    Ok(())
}

/// Tells `replanned` when the GPUs to withdraw or to reset have changed.
pub async fn run(
    repairer: Arc<Repairer>,
    sentinel: Option<&Path>,
    replanned: watch::Sender<()>,
) -> Result<Infallible, Fatal> {
    let context = &repairer.context;
    let (mut states, mut faults, mut metadata) =
        (context.states.clone(), context.faults.clone(), context.own_node.metadata.clone());
    let (mut resets, mut reported) = (repairer.resets(), LogOnce::default());
    let is_idle = || !repairer.is_resetting.load(Ordering::SeqCst);
    loop {
        let (node, latest) = (states.borrow_and_update().shared(), metadata.borrow_and_update().clone());
        let mut pause = None;
        if let Some((node, latest)) = node.zip(latest) {
            let (own, copy) = (repairer.clone(), latest.clone());
            let plan = spawn_blocking(move || planner::plan(&own, &node, &copy)).await?;
            let before = repairer.plan.send_replace(plan.clone());
            if (&before.withdrawn, &before.jobs) != (&plan.withdrawn, &plan.jobs) {
                replanned.send_replace(());
            }
            let failures = node_writer::write(&context.own_node, &latest, sentinel, &plan, is_idle()).await;
            pause = if plan.is_waiting { Some(POLL) } else { (!failures.is_empty()).then_some(WRITE_RETRY) };
            let reports = [plan.reports, plan.reboots, plan.replacements, failures].concat();
            reported.new_messages(reports).for_each(|report| context.events.warn("GpuRepair", report));
        } else if is_idle() {
            // Without a scan, the last plan stands. DCGM must not stay paused for that long.
            pause = dcgm::resume(&context.own_node).await.is_err().then_some(WRITE_RETRY);
        }
        tokio::select! {
            changed = states.changed() => changed?,
            changed = metadata.changed() => changed?,
            Ok(()) = faults.changed() => {}
            Ok(()) = resets.changed() => {}
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
}
