//! The health probe: checks that a GPU's firmware responds, and reads the GPU's recovery action.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::errors::{describe, is_unsupported};
use super::raw;
use crate::types::RecoveryAction;

type Answer = Result<Option<RecoveryAction>, String>;
/// A GPU's last answer, and when it came. The lock is held during a probe.
type Latest = Arc<Mutex<Option<(Instant, Answer)>>>;
type Call = fn(&Device<'_>) -> Result<(), NvmlError>;

/// The probe is the first of these calls that the GPU supports. The first two reach the firmware, and the
/// last only the kernel module.
const CALLS: [(&str, Call); 3] = [
    ("nvmlDeviceGetEccMode", |gpu| gpu.is_ecc_enabled().map(drop)),
    ("nvmlDeviceGetPcieReplayCounter", |gpu| gpu.pcie_replay_counter().map(drop)),
    ("nvmlDeviceGetMemoryInfo", |gpu| raw::total_memory(gpu).map(drop)),
];

/// A request that arrives during a probe shares that probe's answer. Each firmware call that times out logs
/// XID 119, and three of those mark the GPU for reset.
pub(super) fn probe(gpu: &Device<'_>, index: u32) -> Answer {
    static GPUS: Mutex<BTreeMap<u32, Latest>> = Mutex::new(BTreeMap::new());
    let asked_at = Instant::now();
    let latest = GPUS.lock().unwrap_or_else(PoisonError::into_inner).entry(index).or_default().clone();
    let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, answer)) = latest.as_ref().filter(|(at, _)| *at > asked_at) {
        return answer.clone();
    }
    let answer = ask(gpu);
    *latest = Some((Instant::now(), answer.clone()));
    answer
}

fn ask(gpu: &Device<'_>) -> Answer {
    let is_unavailable = |error: &NvmlError| {
        is_unsupported(error) || matches!(error, NvmlError::InvalidArg | NvmlError::NoPermission)
    };
    let action = match raw::recovery_action(gpu) {
        Ok(action) => Some(action),
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => {
            return Err(describe("nvmlDeviceGetFieldValues", &error));
        }
        Err(error) if is_unavailable(&error) || lacks_the_field(gpu) => None,
        Err(_) => Some(RecoveryAction::UNKNOWN),
    };
    // The GPU is already known to be faulty, so skip the call to its firmware, which may hang.
    if action.is_some_and(RecoveryAction::is_a_fault) {
        return Ok(action);
    }
    let mut answers = CALLS.iter().map(|(name, call)| (name, call(gpu)));
    match answers.find(|(_, answer)| !answer.as_ref().is_err_and(is_unavailable)) {
        Some((name, Err(error))) => Err(describe(name, &error)),
        _ => Ok(action),
    }
}

/// Whether the driver predates the recovery action field. Such a driver may return any error for the field.
fn lacks_the_field(gpu: &Device<'_>) -> bool {
    let branch =
        gpu.nvml().sys_driver_version().ok().and_then(|version| version.split('.').next()?.parse().ok());
    branch.is_some_and(|branch: u32| branch < 565)
}
