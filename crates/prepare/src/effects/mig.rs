//! Creates and destroys on-demand MIG partitions, and switches MIG mode as they need.
//!
//! Each step is written to the record on disk before it runs. A GPU instance is destroyed only if the record shows that
//! it belongs to the claim.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use cdi::ContainerEdits;
use model::record::{DeviceKind, HeldDevice, HeldPartition, OnDemand, Record, Stage};
use node::NodeSnapshot;
use node::specs::edits;
use nvidia::{Effort, GpuInstance, Kernel, MigEditor, MigError, NvmlError};
use store::Store;

use super::effect::{DriverNeed, Effect};
use crate::context::Context;
use crate::error::Error;

/// The effort for an optional mode change, which only saves a later claim some time.
const LIGHT_EFFORT: Effort = Effort { timeout: Duration::from_secs(3), may_stop_health_monitor: false };

pub struct Mig;

impl Effect for Mig {
    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Partitioner::new(context, node).shape(record)
    }

    fn cdi_edits(&self, device: &HeldDevice, edits: &mut ContainerEdits) {
        edits.device_nodes.extend_from_slice(device.made_nodes());
    }

    fn undo_needs(&self, _: &Context, record: &Record) -> DriverNeed {
        match record.on_demand().is_empty() {
            _ if record.has_something_to_undo() => DriverNeed::Required,
            // The GPU may still be in a MIG mode that was switched on for the claim.
            false => DriverNeed::IfPresent,
            true => DriverNeed::None,
        }
    }

    fn undo(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Partitioner::new(context, node).undo(record, &record.on_demand())
    }

    fn sweep(&self, context: &Context, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        node.map_or(Ok(()), |node| Partitioner::new(context, node).restore_idle_modes())
    }
}

struct Partitioner<'a> {
    store: &'a Store,
    kernel: &'a Kernel,
    node: &'a NodeSnapshot,
    library: PathBuf,
}

impl<'a> Partitioner<'a> {
    fn new(Context { store, kernel, .. }: &'a Context, node: &'a NodeSnapshot) -> Self {
        Self { store, kernel, node, library: node.library() }
    }

    /// Sets the MIG mode and creates the partitions that the record needs. For a plain claim, this does not start NVML.
    fn shape(&self, record: &mut Record) -> Result<(), Error> {
        let mut made_now = Vec::new();
        let outcome = (0..record.devices.len()).try_for_each(|at| {
            let device = &record.devices[at];
            match &device.kind {
                _ if device.admin_access => Ok(()),
                DeviceKind::Vfio(vfio)
                    if self.store.vfio_bindings.get(vfio.address, &record.boot_id)?.is_some() =>
                {
                    Ok(())
                }
                DeviceKind::Vfio(_) if self.node.inventory.gpu(&device.uuid).is_none() => Ok(()),
                DeviceKind::Gpu | DeviceKind::Vfio(_) => self
                    .make_whole(&mut self.editor(&device.uuid), &device.uuid, Effort::FULL)
                    .map_err(about(&device.name)),
                DeviceKind::Mig(HeldPartition { on_demand: None, .. }) | DeviceKind::ImexChannel(_) => Ok(()),
                DeviceKind::Mig(_) => self.make(record, at, &mut made_now),
            }
        });
        // Undo only what this call created, because a pod may be running on an earlier call's partitions.
        if outcome.is_err()
            && let Err(error) = self.undo(record, &made_now)
        {
            tracing::warn!("cannot take back a failed prepare, so the next call will: {error}");
        }
        outcome
    }

    /// Destroys the partitions that were created for the record's devices at these indexes.
    fn undo(&self, record: &mut Record, devices: &[usize]) -> Result<(), Error> {
        let mut by_gpu = BTreeMap::<_, Vec<_>>::new();
        devices.iter().for_each(|at| by_gpu.entry(record.devices[*at].uuid.clone()).or_default().push(*at));
        // One busy partition must not keep the others from being destroyed.
        let mut outcome = Ok(());
        for (uuid, own) in by_gpu {
            let mut gpu = self.editor(&uuid);
            for at in own {
                outcome = outcome.and(self.leave(&mut gpu, record, at));
            }
            // A failure is harmless: the next claim for the whole GPU also turns MIG mode off.
            if let Err(error) = self.restore_mode(&mut gpu, &uuid) {
                tracing::warn!("{uuid} stays in MIG mode for now: {error}");
            }
        }
        outcome
    }

    /// Destroys a partition, unless another share still has it.
    fn leave(&self, gpu: &mut MigEditor<'_>, record: &mut Record, at: usize) -> Result<(), Error> {
        let sharers = self.stages_of_sharers(record, at, false)?;
        if sharers.iter().any(|stage| matches!(stage, Stage::Made { .. })) {
            return self.advance(record, at, Stage::Absent);
        }
        self.destroy(gpu, record, at)
    }

    /// Turns MIG mode off on the idle GPUs where this driver turned it on. Takes the GPUs' locks itself.
    fn restore_idle_modes(&self) -> Result<(), Error> {
        let gpus = self.node.inventory.gpus.iter().filter(|gpu| gpu.mig.instances.is_empty());
        for uuid in gpus.map(|gpu| &gpu.uuid).filter(|uuid| self.store.mig_modes.is_ours(uuid)) {
            let _lock = self.store.claims.lock_gpu(uuid)?;
            if self.store.claims.holders(uuid)?.is_empty()
                && let Err(error) = self.restore_mode(&mut self.editor(uuid), uuid)
            {
                tracing::debug!("{uuid} stays in MIG mode for now: {error}");
            }
        }
        Ok(())
    }

    fn make(&self, record: &mut Record, at: usize, made_now: &mut Vec<usize>) -> Result<(), Error> {
        // Claims that share a partition own it together, so continue from the furthest stage that any has reached.
        let own = record.devices[at].on_demand().map(|(_, on_demand)| on_demand.stage.clone());
        let stages = self.stages_of_sharers(record, at, true)?.into_iter().chain(own);
        if let Some(furthest) = stages.max_by_key(Stage::progress) {
            self.advance(record, at, furthest)?;
        }
        let device = record.devices[at].clone();
        let Some((placement, on_demand)) = device.on_demand() else { return Ok(()) };
        let (mut gpu, failed) = (self.editor(&device.uuid), about(&device.name));
        let mig = gpu.read().map_err(&failed)?;

        let ours = own_instance(&mig, placement, on_demand);
        if !ours.is_some_and(|instance| {
            matches!(on_demand.stage, Stage::Made { .. }) && mig.is_undivided(instance)
        }) {
            made_now.push(at);
            self.destroy(&mut gpu, record, at)?;
            let is_in_the_way =
                |other: &&GpuInstance| other.placement.overlaps(placement) && Some(*other) != ours;
            if let Some(other) = mig.instances.iter().find(is_in_the_way) {
                let cause = format!(
                    "GPU instance {}, which someone else made, is in its place; recreate the pod",
                    other.id
                );
                return Err(failed(MigError::Unusable(cause)));
            }
            if !mig.enabled {
                self.store.mig_modes.set_ours(&device.uuid, true)?;
                self.switch(&mut gpu, &device.uuid, true, Effort::FULL).map_err(&failed)?;
            }
            self.advance(record, at, Stage::Creating)?;
            if let Err(error) = gpu.create(on_demand.profile_id, placement) {
                // NVML definitely refused, so any instance that appears at the placement is not this claim's.
                if matches!(error, MigError::Nvml(NvmlError::Refused(_))) {
                    self.advance(record, at, Stage::Absent)?;
                }
                return Err(failed(error));
            }
            self.advance(record, at, Stage::Filling)?;
            gpu.fill(on_demand.profile_id, placement).map_err(&failed)?;
        }
        let made = gpu.partition(placement, self.kernel).map_err(&failed)?;
        let nodes = edits::capability_nodes(self.node, &made)
            .map_err(|cause| failed(MigError::Unusable(cause.into())))?;
        if let Some(failure) =
            self.node.complete_host_dev(&self.node.device_nodes.of_partition(&made).unwrap_or_default())
        {
            tracing::warn!("{failure}");
        }
        self.advance(
            record,
            at,
            Stage::Made { instance_id: made.instance_id, uuid: made.compute.uuid, nodes },
        )
    }

    fn destroy(&self, gpu: &mut MigEditor<'_>, record: &mut Record, at: usize) -> Result<(), Error> {
        let device = record.devices[at].clone();
        let Some((placement, on_demand)) = device.on_demand().filter(|(_, part)| part.stage != Stage::Absent)
        else {
            return Ok(());
        };
        let destroy = |mig: nvidia::Mig| own_instance(&mig, placement, on_demand).map(|instance| instance.id);
        gpu.read()
            .and_then(|mig| destroy(mig).map_or(Ok(()), |id| gpu.destroy(id)))
            .map_err(about(&device.name))?;
        self.store.changes.note();
        // Ignore a failed write: a full disk must not stop a release, and a stale record costs only one more NVML
        // query.
        let _ = self.advance(record, at, Stage::Absent);
        Ok(())
    }

    /// The stage that each other share of the same partition has reached in this boot.
    fn stages_of_sharers(
        &self,
        record: &Record,
        at: usize,
        include_pending_releases: bool,
    ) -> Result<Vec<Stage>, Error> {
        let device = &record.devices[at];
        if device.share_id.is_none() {
            return Ok(Vec::new());
        }
        let mut others = self.store.claims.records_on(&device.uuid)?;
        let is_unknown = |other: &&Record| {
            other.salvaged && other.uid != record.uid && !self.store.pending_releases.contains(&other.uid)
        };
        if let Some(other) = others.iter().find(is_unknown) {
            return Err(
                store::Error::UnknownHolder(other.uid.clone(), "it and its copy are damaged".into()).into()
            );
        }
        others.retain(|other| {
            other.uid != record.uid
                && other.boot_id == record.boot_id
                && (include_pending_releases || !self.store.pending_releases.contains(&other.uid))
        });
        let own = record.devices.iter().enumerate().filter(|(other, _)| *other != at).map(|(_, share)| share);
        let shares =
            others.iter().flat_map(Record::owned).chain(own).filter(|other| other.is_share_of_same(device));
        Ok(shares.filter_map(|other| Some(other.on_demand()?.1.stage.clone())).collect())
    }

    /// Turns MIG mode off. The last scan may predate this driver's own switch to MIG mode, so the store is checked too.
    fn make_whole(&self, gpu: &mut MigEditor<'_>, uuid: &str, effort: Effort) -> Result<(), MigError> {
        if !self.store.mig_modes.is_ours(uuid)
            && self.node.inventory.gpu(uuid).is_none_or(|gpu| !gpu.mig.enabled)
        {
            return Ok(());
        }
        if !gpu.read()?.instances.is_empty() {
            return Err(MigError::Unusable("someone else has partitioned it; recreate the pod".into()));
        }
        self.switch(gpu, uuid, false, effort)?;
        // If this write fails, the next claim only makes one more NVML query.
        let _ = self.store.mig_modes.set_ours(uuid, false);
        self.store.changes.note();
        Ok(())
    }

    fn restore_mode(&self, gpu: &mut MigEditor<'_>, uuid: &str) -> Result<(), MigError> {
        let is_due = self.store.mig_modes.is_ours(uuid) && gpu.read()?.instances.is_empty();
        if is_due { self.make_whole(gpu, uuid, LIGHT_EFFORT) } else { Ok(()) }
    }

    /// Switches MIG mode. If the GPU turns out to need a reset, its devices for the other mode are no longer published.
    fn switch(
        &self,
        gpu: &mut MigEditor<'_>,
        uuid: &str,
        enabled: bool,
        effort: Effort,
    ) -> Result<(), MigError> {
        let switched = gpu.set_mode(enabled, effort);
        if let Err(MigError::NeedsReset) = switched {
            let _ = self.store.mig_modes.note_fixed(uuid, &self.node.boot_id);
        }
        switched
    }

    fn advance(&self, record: &mut Record, at: usize, stage: Stage) -> Result<(), Error> {
        record.devices[at].set_stage(stage);
        Ok(self.store.claims.write(record)?)
    }

    fn editor<'b>(&'b self, uuid: &'b str) -> MigEditor<'b> {
        MigEditor::new(&self.node.nvml, &self.library, uuid)
    }
}

/// The GPU instance that was created for this claim, whether or not it is complete.
fn own_instance<'a>(
    mig: &'a nvidia::Mig,
    placement: nvidia::Placement,
    on_demand: &OnDemand,
) -> Option<&'a GpuInstance> {
    mig.instance_at(on_demand.profile_id, placement).filter(|instance| match &on_demand.stage {
        Stage::Absent => false,
        Stage::Creating => instance.computes.is_empty(),
        Stage::Filling => true,
        Stage::Made { instance_id, uuid, .. } => {
            instance.id == *instance_id && instance.computes.iter().all(|c| c.uuid == *uuid)
        }
    })
}

fn about(device: &str) -> impl Fn(MigError) -> Error {
    move |cause| Error::Gpu(format!("cannot change the GPU for {device}: {cause}").into())
}
