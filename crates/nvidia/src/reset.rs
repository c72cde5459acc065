//! Resets GPUs with `nvidia-smi`, because NVML has no public call for that.

use std::path::Path;
use std::time::Duration;

use crate::nvml::protocol::{GpuFacts, GpuId, Request};
use crate::nvml::smi::{self, Outcome};
use crate::nvml::{Access, Nvml, NvmlGuard, Session};
use crate::types::{Gpu, NvmlError, PciAddress, RecoveryAction, Remap};

/// `nvidia-smi` first wakes every GPU, and then waits for the firmware of the reset GPUs to boot.
const RESET_LIMIT: Duration = Duration::from_secs(180);

/// Why a GPU was not reset, or is not healthy afterwards.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResetError {
    /// Another process has a GPU open. Nothing has changed.
    #[error("{0}")]
    InUse(String),
    /// The GPU or its hypervisor does not allow a reset. Nothing has changed, and a retry won't help.
    #[error("{0}")]
    NotSupported(String),
    /// The GPU answers after the reset, but still has this problem.
    #[error("after the reset, {0}")]
    StillFaulty(String),
    /// NVML or `nvidia-smi` failed or timed out. The GPU may still have been reset.
    #[error(transparent)]
    Nvml(#[from] NvmlError),
}

/// Waits until the workers of all processes have closed a GPU, and runs `check` before any can open it again.
pub fn while_closed<T>(
    nvml: &Nvml,
    uuid: &str,
    address: PciAddress,
    check: impl FnOnce() -> T,
) -> Result<T, NvmlError> {
    nvml.lock_for_reset(uuid, vec![address]).map(|_guard| check())
}

/// A set of GPUs that no NVML worker has open, or can open until this is dropped.
pub struct ClosedGpus<'a> {
    nvml: &'a Nvml,
    first: &'a str,
    uuids: String,
    guard: NvmlGuard,
}

impl<'a> ClosedGpus<'a> {
    /// Waits until the workers of all processes have closed a GPU and its peers. Other GPUs stay monitored.
    pub fn new(nvml: &'a Nvml, gpu: &'a Gpu, peers: &[&Gpu]) -> Result<Self, NvmlError> {
        let gpus = || [gpu].into_iter().chain(peers.iter().copied());
        let addresses = gpus().map(|gpu| gpu.pci_address).collect::<Option<_>>();
        let addresses = addresses.ok_or(NvmlError::Refused("the GPU's PCI address is unknown".into()))?;
        let uuids = Vec::from_iter(gpus().map(|gpu| gpu.uuid.as_str())).join(",");
        Ok(Self { nvml, first: &gpu.uuid, uuids, guard: nvml.lock_for_reset(&gpu.uuid, addresses)? })
    }

    /// Resets the GPUs with the `nvidia-smi` of a library volume. They lose their partitions and settings.
    pub fn reset(self, volume: &Path) -> Result<(), ResetError> {
        // Without `-i`, this would reset every GPU of the node.
        let arguments = ["-r", "-i", &self.uuids];
        match smi::run_locked(self.nvml, self.guard, volume, self.first, &arguments, RESET_LIMIT)? {
            Outcome::Done(_) => Ok(()),
            Outcome::NotSupported(complaint) => Err(ResetError::NotSupported(complaint)),
            Outcome::Failed(complaint) if is_about_a_holder(&complaint) => Err(ResetError::InUse(complaint)),
            Outcome::Failed(complaint) => Err(NvmlError::Refused(complaint).into()),
        }
    }
}

fn is_about_a_holder(complaint: &str) -> bool {
    ["in use by", "being used by"].iter().any(|phrase| complaint.to_lowercase().contains(phrase))
}

/// Checks with a new worker that a reset GPU answers under its UUID, needs no recovery, and has remapped its bad rows.
///
/// Call it before partitions are created, because those hide the row remaps.
pub fn verify_reset(nvml: &Nvml, library: &Path, gpu: &Gpu) -> Result<(), ResetError> {
    let (mut session, index) = Session::start_on(nvml, library, gpu, Access::Reading)?;
    let facts: GpuFacts = session.query(Request::Describe(GpuId::Index(index)))?;
    let action: Option<RecoveryAction> = session.query(Request::Probe { index })?;
    let problem = match (action, facts.remap) {
        _ if facts.uuid.as_ref() != Some(&gpu.uuid) => "another GPU answers at its address".into(),
        (Some(action), _) if action.is_a_fault() || action == RecoveryAction::UNKNOWN => action.to_string(),
        (_, Some(Remap::Pending)) => "a row remap is still pending".into(),
        (_, Some(Remap::Failed)) => "a row remap has failed".into(),
        (_, None) => "its row remaps can't be read".into(),
        (_, Some(Remap::Clear | Remap::Unknown)) => return Ok(()),
    };
    Err(ResetError::StillFaulty(problem))
}
