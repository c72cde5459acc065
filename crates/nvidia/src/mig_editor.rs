//! Changing one GPU's partitions.

use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::describe::partitions;
use crate::kernel::Kernel;
use crate::nvml::protocol::{GpuFacts, GpuId, MigChange, ModeChange, Request};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{Mig, NvmlError, Partition, Placement};

/// Why a MIG change failed. The GPU may be partly changed, so read its state again before continuing.
#[derive(Debug, thiserror::Error)]
pub enum MigError {
    /// NVML failed or timed out.
    #[error(transparent)]
    Nvml(#[from] NvmlError),
    /// The GPU can't switch its MIG mode without a reset.
    #[error(
        "its MIG mode changes only with a GPU reset; set it with `nvidia-smi -mig`, and reset the GPU or reboot"
    )]
    NeedsReset,
    /// The instance was created, but can't be given to a container.
    #[error("{0}")]
    Unusable(String),
}

/// How a MIG mode change deals with other workers that have the GPU open.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// How long to wait for other workers to close the GPU.
    pub timeout: Duration,
    /// Whether to try again with every other worker on the node stopped, including the health monitor, if the
    /// GPU is still in use. NVIDIA does not promise that a client of other GPUs never blocks the change.
    pub may_stop_health_monitor: bool,
}

impl Effort {
    /// For a change that a caller is waiting for. The kubelet gives a call 45 s.
    pub const FULL: Self = Self { timeout: Duration::from_secs(30), may_stop_health_monitor: true };
}

/// Changes one GPU's MIG state, and locks the GPU against other editors. After an error, the next call starts
/// a new worker.
pub struct MigEditor<'a> {
    nvml: &'a Nvml,
    library: &'a Path,
    gpu: &'a str,
    session: Option<Session>,
}

impl<'a> MigEditor<'a> {
    /// An editor for the GPU with this UUID. The worker starts with the first call.
    pub fn new(nvml: &'a Nvml, library: &'a Path, gpu: &'a str) -> Self {
        Self { nvml, library, gpu, session: None }
    }

    /// The GPU's current MIG state.
    pub fn read(&mut self) -> Result<Mig, MigError> {
        Ok(self.facts()?.mig)
    }

    /// Whether any process runs on the GPU or on one of its instances.
    pub fn is_busy(&mut self) -> Result<bool, MigError> {
        self.ask(Access::Changing(self.gpu), Request::IsBusy { gpu: self.gpu.into() })
    }

    /// Switches MIG mode on or off. Does nothing if the GPU is already in that mode.
    pub fn set_mode(&mut self, enabled: bool, effort: Effort) -> Result<(), MigError> {
        match self.read()? {
            mig if mig.enabled == enabled && mig.pending == enabled => return Ok(()),
            mig if !mig.switchable => {
                return if mig.enabled == enabled { Ok(()) } else { Err(MigError::NeedsReset) };
            }
            _ => {}
        }
        let mut outcome = match self.switch_in_place(effort.timeout, enabled)? {
            Some(outcome) => outcome,
            None => self.switch(Access::SwitchingMode(self.gpu, effort.timeout), enabled)?,
        };
        if outcome == ModeChange::InUse && self.nvml.wait_for_killed_workers() {
            outcome = self.switch(Access::SwitchingMode(self.gpu, effort.timeout), enabled)?;
        }
        if outcome == ModeChange::InUse && effort.may_stop_health_monitor {
            outcome = self.switch(Access::SwitchingModeAlone(self.gpu, effort.timeout), enabled)?;
        }
        let refusal = "nvmlDeviceSetMigMode: the GPU is in use by another client. \
                       Stop whatever has the GPU open, such as DCGM or a monitoring agent";
        match outcome {
            ModeChange::Made => Ok(()),
            ModeChange::NeedsReset => Err(MigError::NeedsReset),
            ModeChange::InUse => Err(NvmlError::Refused(refusal.into()).into()),
        }
    }

    /// The running worker keeps the GPU awake. Without persistence mode, each new worker would wait seconds for it.
    fn switch_in_place(&mut self, timeout: Duration, enabled: bool) -> Result<Option<ModeChange>, MigError> {
        let Some(mut session) = self.session.take() else { return Ok(None) };
        let outcome =
            session.ask_for_mode_change(Request::SetMode { gpu: self.gpu.into(), enabled }, timeout)?;
        self.session = (outcome == Some(ModeChange::Made)).then_some(session);
        Ok(outcome)
    }

    fn switch(&mut self, access: Access<'_>, enabled: bool) -> Result<ModeChange, MigError> {
        let outcome = self.ask(access, Request::SetMode { gpu: self.gpu.into(), enabled });
        self.session = None;
        outcome
    }

    /// Creates a GPU instance. [`NvmlError::Refused`] guarantees that no instance was created.
    pub fn create(&mut self, profile_id: u32, placement: Placement) -> Result<(), MigError> {
        self.change(MigChange::Create { profile_id, placement })
    }

    /// Gives an empty GPU instance one compute instance of its full size.
    pub fn fill(&mut self, profile_id: u32, placement: Placement) -> Result<(), MigError> {
        self.change(MigChange::Fill { profile_id, placement, slices: None })
    }

    /// Adds a compute instance of this many slices to a GPU instance.
    pub fn add_compute(
        &mut self,
        profile_id: u32,
        placement: Placement,
        slices: u32,
    ) -> Result<(), MigError> {
        self.change(MigChange::Fill { profile_id, placement, slices: Some(slices) })
    }

    /// Destroys a GPU instance with its compute instances.
    pub fn destroy(&mut self, instance_id: u32) -> Result<(), MigError> {
        self.change(MigChange::Destroy { instance_id })
    }

    /// The MIG device of the GPU instance at this placement.
    pub fn partition(&mut self, placement: Placement, kernel: &Kernel) -> Result<Partition, MigError> {
        let facts = self.facts()?;
        let bound = || kernel.bound_gpus().find(|gpu| gpu.uuid.as_deref() == Some(self.gpu))?.minor;
        let minor =
            facts.minor.or_else(bound).ok_or(MigError::Unusable("the GPU has no device minor".into()))?;
        let (partitions, problems) = partitions(&facts.mig, minor, kernel);
        let found = partitions.into_iter().find(|partition| partition.placement == placement);
        found.ok_or_else(|| {
            MigError::Unusable(format!("the new partition was not found. {}", problems.join("; ")))
        })
    }

    fn facts(&mut self) -> Result<GpuFacts, MigError> {
        self.ask(Access::Changing(self.gpu), Request::Describe(GpuId::Uuid(self.gpu.into())))
    }

    fn change(&mut self, change: MigChange) -> Result<(), MigError> {
        self.ask(Access::Changing(self.gpu), Request::Change { gpu: self.gpu.into(), change })
    }

    /// A worker that missed a deadline is killed, so that its call can't finish behind the caller's back.
    fn ask<T: DeserializeOwned>(&mut self, access: Access<'_>, request: Request) -> Result<T, MigError> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => Session::start(self.nvml, self.library, access)?.0,
        };
        let answer = session.ask(request)?;
        self.session = Some(session);
        Ok(answer)
    }
}
