//! Resets one idle GPU: record what it will lose, have its holders close it, reset it, verify it, and restore it.
//!
//! The record is synced first. After a kill at any later step, the GPU stays withdrawn and the restore is repeated.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kubelet_plugin::NodeMetadata;
use model::devices::gpu_name;
use model::repair::{Repair, Restore};
use nvidia::{ClosedGpus, Gpu, ResetError, verify_reset};
use prepare::gpu_state;
use process::Fatal;
use tokio::runtime::Handle;

use super::holders::{self, Daemons};
use super::plan::Job;
use super::shared::{FinishedReset, Repairer, now};
use super::{dcgm, planner};
use crate::operations::{LockedGpu, Operation};

pub struct Reset {
    pub repairer: Arc<Repairer>,
    pub runtime: Handle,
}

impl Operation for Reset {
    fn reason(&self) -> &'static str {
        "GpuReset"
    }

    fn outcome(&self) -> &'static str {
        "reset"
    }

    /// A claim that is only allocated has no process, and its prepare waits until the GPU is restored.
    fn settle_time(&self) -> Option<Duration> {
        None
    }

    fn is_due(&self, gpu: &Gpu, _: &NodeMetadata) -> bool {
        self.repairer.plan.borrow().withdrawn.contains(&gpu.uuid)
    }

    fn peers(&self, gpu: &Gpu) -> Option<Vec<String>> {
        self.repairer.plan.borrow().jobs.get(&gpu.uuid).map(|job| job.peers.clone())
    }

    fn act(&self, locked: &LockedGpu<'_>) -> Result<(), Fatal> {
        // The plan may be older than the last reset, and the scan older than the wait for the locks.
        let is_latest = self
            .repairer
            .context
            .states
            .borrow()
            .ready()
            .is_some_and(|node| node.scanned_at == locked.node.scanned_at);
        let job = is_latest.then(|| {
            planner::plan(&self.repairer, locked.node, locked.metadata).jobs.remove(&locked.gpu.uuid)
        });
        let Some(job) =
            job.flatten().filter(|job| job.peers.iter().eq(locked.peers.iter().map(|peer| &peer.uuid)))
        else {
            return Ok(());
        };
        // An ended claim's undo may be what the fault prevents. Its processes, if any, are found below.
        locked.require_no_holder(|holder| !holder.is_released)?;
        let gpus = Vec::from_iter([locked.gpu].into_iter().chain(locked.peers.iter().copied()));
        let daemons = if job.resets() {
            holders::daemons_on(&self.repairer.context, locked, &gpus)?
        } else {
            Daemons::default()
        };
        let restores =
            gpus.iter().map(|gpu| self.record(locked, gpu, &daemons)).collect::<Result<Vec<_>, _>>()?;

        self.repairer.is_resetting.store(true, Ordering::SeqCst);
        let reset = job.resets().then(|| self.close_and_reset(locked, &gpus, &restores, &job, &daemons));
        let succeeded = reset.as_ref().and_then(|reset| *reset.as_ref().ok()?);
        let mut outcome = Ok(());
        for (gpu, restore) in gpus.iter().zip(&restores) {
            let restored = self.restore(locked, gpu, restore, succeeded.is_some());
            locked.store.restores.note(&gpu.uuid);
            let finished = FinishedReset { succeeded, restored: restored.is_ok().then(Instant::now) };
            self.repairer.resets.send_modify(|resets| resets.extend([(gpu.uuid.clone(), finished)]));
            outcome = outcome.and(restored);
        }
        self.repairer.is_resetting.store(false, Ordering::SeqCst);
        self.repairer.resets.send_modify(|_| {});
        locked.store.changes.note();
        reset.transpose().and(outcome)
    }
}

impl Reset {
    /// Returns what the GPU is to get back. An earlier record stands, because the GPU may have lost all of it already.
    fn record(&self, locked: &LockedGpu<'_>, gpu: &Gpu, daemons: &Daemons) -> Result<Restore, Fatal> {
        // Otherwise the planner would take the new record for that of the last reset, and drop it.
        if self.repairer.last_reset(&gpu.uuid).is_some_and(|reset| reset.restored.is_some()) {
            self.repairer.resets.send_modify(|resets| resets.retain(|uuid, _| *uuid != gpu.uuid));
        }
        if let Some(earlier) = locked.store.repairs.get(&gpu.uuid)?.restore {
            return Ok(earlier);
        }
        let (restore, lost) = gpu_state::read(locked.node, gpu, daemons.has_persistenced);
        if !lost.is_empty() {
            let message = format!(
                "{} does not tell its {}, so a reset restores the driver's default",
                gpu_name(gpu),
                lost.join(", ")
            );
            self.repairer.context.events.warn(self.reason(), &message);
        }
        locked.store.repairs.update(&gpu.uuid, |repair| repair.restore = Some(restore.clone()))?;
        Ok(restore)
    }

    /// A GPU that has no fault to keep it unschedulable stays withdrawn until it passes the checks.
    fn restore(
        &self,
        locked: &LockedGpu<'_>,
        gpu: &Gpu,
        restore: &Restore,
        is_verified: bool,
    ) -> Result<(), Fatal> {
        let (node, name) = (locked.node, gpu_name(gpu));
        let is_faulty = self
            .repairer
            .context
            .faults
            .borrow()
            .of(&gpu.uuid)
            .any(|fault| fault.location.placement.is_none());
        if !is_verified && !is_faulty {
            verify_reset(&node.nvml, &node.library(), gpu)
                .map_err(|cause| format!("{name} fails its checks: {cause}"))?;
        }
        gpu_state::apply(node, gpu, restore)
            .map_err(|cause| format!("cannot restore the partitions and settings of {name}: {cause}").into())
    }

    /// Returns when the GPUs were reset, if they are healthy afterwards. An error means that no reset has started.
    fn close_and_reset(
        &self,
        locked: &LockedGpu<'_>,
        gpus: &[&Gpu],
        restores: &[Restore],
        job: &Job,
        daemons: &Daemons,
    ) -> Result<Option<Instant>, Fatal> {
        let (Repairer { context, metrics, .. }, LockedGpu { gpu, node, store, .. }) =
            (&*self.repairer, locked);
        if daemons.has_dcgm {
            self.runtime
                .block_on(dcgm::pause(&context.own_node))
                .map_err(|cause| format!("cannot pause DCGM: {cause}"))?;
        }
        // A GPU that can't be closed uses up its attempts, so that a reboot is asked for in the end.
        let count = |cause: Fatal| {
            let attempt = |repair: &mut Repair| repair.attempts.extend(job.is_automatic.then(|| now(node)));
            store.repairs.update(&gpu.uuid, attempt).map_or_else(Fatal::from, |_| cause)
        };
        for (gpu, _) in gpus.iter().zip(restores).filter(|(_, restore)| restore.persistence) {
            node.settings(&gpu.uuid)
                .set_persistence(false)
                .map_err(|cause| count(format!("cannot turn persistence mode off: {cause}").into()))?;
        }
        holders::wait_for_daemons(context, locked, gpus)?;
        let closed = ClosedGpus::new(&node.nvml, gpu, &locked.peers).map_err(|cause| count(cause.into()))?;
        holders::require_none(context, locked, gpus)?;

        // The attempt counts from before it starts, so that a reset which kills the plugin or the node is limited too.
        let before = store.repairs.get(&gpu.uuid)?;
        store.repairs.update(&gpu.uuid, |repair| {
            repair.attempts.extend(job.is_automatic.then(|| now(node)));
            repair.served.extend(job.requests.iter().cloned());
        })?;
        let started = Instant::now();
        let verify = |()| gpus.iter().try_for_each(|gpu| verify_reset(&node.nvml, &node.library(), gpu));
        let (reset, returned) = (closed.reset(node.volume.path()), Instant::now());
        let outcome = reset.and_then(verify);
        let names = Vec::from_iter(gpus.iter().map(|gpu| gpu_name(gpu))).join(", ");
        match &outcome {
            Ok(()) => context.events.note(self.reason(), &format!("the reset of {names} has succeeded")),
            Err(ResetError::InUse(complaint)) => {
                store.repairs.update(&gpu.uuid, |repair| {
                    (repair.attempts, repair.served) = (before.attempts, before.served)
                })?;
                return Err(complaint.as_str().into());
            }
            Err(cause) => {
                context.events.warn(self.reason(), &format!("the reset of {names} has failed: {cause}"))
            }
        }
        if let Err(ResetError::NotSupported(_)) = outcome {
            store.repairs.update(&gpu.uuid, |repair| repair.unsupported_in = Some(node.boot_id.clone()))?;
        }
        metrics.repairs.count_reset(gpu, outcome.is_ok(), started.elapsed());
        Ok(outcome.is_ok().then_some(returned))
    }
}
