//! What a faulty GPU needs, and what is stored about its resets.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use nvidia::{ComputeMode, Gpu, GpuInstance, Inventory, Remap, TimeSlice};
use serde::{Deserialize, Serialize};

use crate::faults::{Cause, Fault, REMAP_FAILED};

/// How long an attempt counts against the limit.
const MEMORY_SECONDS: i64 = 24 * 3600;

/// What the plugin may do about a faulty GPU. Each mode includes the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RepairMode {
    Observe,
    Reset,
    Evict,
}

#[derive(Clone, Copy)]
pub struct RepairSettings {
    pub mode: RepairMode,
    /// How many automatic resets a GPU gets in 24 hours.
    pub max_resets: NonZeroUsize,
    /// The least time from one automatic reset of a GPU to the next.
    pub reset_interval: Duration,
    /// If more of the node's GPUs fail at once, no pod is evicted for them.
    pub max_faulty_gpus: usize,
}

/// A time in seconds since 1970, and the boot that it fell in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Moment {
    pub at: i64,
    pub boot_id: String,
}

impl Moment {
    /// Whether this was at most 24 hours before `now`.
    pub fn is_recent(&self, now: &Self) -> bool {
        now.at.saturating_sub(self.at) < MEMORY_SECONDS
    }
}

/// One GPU's history of repairs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Repair {
    /// The recent automatic resets. Each is recorded before it starts.
    pub attempts: Vec<Moment>,
    /// The entries of the `reset` annotation that have been acted on.
    pub served: Vec<String>,
    /// The boot in which the GPU refused a reset as not supported.
    pub unsupported_in: Option<String>,
    /// When the Node last began to ask for a reboot because of this GPU.
    pub reboot_asked: Option<Moment>,
    /// The start of a fault that came together with too many others. No pod is evicted for that fault.
    pub suspected_since: Option<i64>,
    /// Set from before a reset until a scan has seen the restored GPU.
    pub restore: Option<Restore>,
}

/// What a GPU had before a reset. A setting is `None` if the GPU did not report it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restore {
    /// A reload of the driver loses all of this anyway.
    pub driver_load: String,
    pub persistence: bool,
    /// The partitions that were not created for a claim.
    pub instances: Vec<GpuInstance>,
    pub compute_mode: Option<ComputeMode>,
    pub time_slice: Option<TimeSlice>,
    pub power_milliwatts: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    Reset,
    /// The string says why no reset will do.
    Reboot(String),
    /// The string says why no reboot will do.
    Replacement(String),
}

impl Repair {
    /// What a GPU with these current faults needs. `gpu` is `None` if the GPU has not answered since the plugin started.
    /// `max_resets` is `None` while the outcome of the last reset is still open.
    pub fn need(
        &self,
        faults: &[&Fault],
        gpu: Option<&Gpu>,
        max_resets: Option<NonZeroUsize>,
        now: &Moment,
    ) -> Option<Need> {
        let xids = || faults.iter().filter(|fault| matches!(fault.cause, Cause::Xid { .. }));
        // The driver may also ask for something else, such as the end of peer-to-peer jobs.
        let needs_reset = xids().any(|fault| fault.asked_for.is_none_or(|action| action.is_a_reset()));
        let attempts = self.attempts.iter().filter(|attempt| attempt.is_recent(now)).count();
        let has_failed_remap = gpu.is_some_and(|gpu| gpu.remap == Some(Remap::Failed));
        let why = match gpu {
            _ if xids().any(|fault| has_failed_remap || fault.cause.xid() == Some(REMAP_FAILED)) => {
                return Some(Need::Replacement("a row remap has failed".into()));
            }
            _ if faults.iter().any(|fault| fault.is_off_the_bus()) => "it has fallen off the bus".into(),
            _ if let Some(action) =
                xids().find_map(|fault| fault.asked_for.filter(|action| action.is_a_reboot())) =>
            {
                action.to_string()
            }
            _ if !needs_reset => return None,
            None => "it does not answer".into(),
            Some(gpu) if gpu.mig.is_vgpu => "a vGPU can't be reset from its virtual machine".into(),
            Some(_) if self.unsupported_in.as_ref() == Some(&now.boot_id) => {
                "it does not support a reset".into()
            }
            Some(_) if max_resets.is_some_and(|limit| attempts >= limit.get()) => {
                format!("it has failed again after {attempts} resets in 24 hours")
            }
            Some(_) => return Some(Need::Reset),
        };
        // Asking again would have the node reboot for ever.
        let has_rebooted = self
            .reboot_asked
            .as_ref()
            .is_some_and(|asked| asked.boot_id != now.boot_id && asked.is_recent(now));
        Some(if has_rebooted {
            Need::Replacement(format!("{why}, and a reboot has not helped"))
        } else {
            Need::Reboot(why)
        })
    }
}

/// The other GPUs that a reset of this one must include. Before Ampere, those are all that NVLink connects it to,
/// directly or not.
pub fn reset_peers<'a>(gpu: &Gpu, inventory: &'a Inventory) -> Result<Vec<&'a Gpu>, String> {
    if gpu.compute_capability.is_some_and(|(major, _)| major >= 8) {
        return Ok(Vec::new());
    }
    let (mut peers, mut next) = (Vec::<&Gpu>::new(), vec![gpu]);
    while let Some(member) = next.pop() {
        let mut missing = BTreeSet::from_iter(member.nvlink_neighbours.iter().copied().map(Some));
        missing.remove(&gpu.pci_address);
        for other in inventory.gpus.iter().filter(|other| other.uuid != gpu.uuid) {
            // A faulty GPU may not tell its links, so the other end counts too.
            let is_linked = missing.remove(&other.pci_address)
                || member.pci_address.is_some_and(|address| other.nvlink_neighbours.contains(&address))
                || other.is_switched && (member.is_switched || member.nvlink_neighbours.is_empty());
            if is_linked && peers.iter().all(|peer| peer.uuid != other.uuid) {
                peers.push(other);
                next.push(other);
            }
        }
        if let Some(Some(address)) = missing.pop_first() {
            return Err(format!(
                "its NVLink peer at {address} must be reset with it, but is excluded or does not answer"
            ));
        }
    }
    Ok(peers)
}
