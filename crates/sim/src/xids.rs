//! What the real driver does about an XID: its line in the kernel log, its NVML events and the recovery action.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::model::events::{self, Event, KERNEL_LOG};
use crate::model::state::State;

pub const FELL_OFF_THE_BUS: u64 = 79;
const GSP_TIMEOUT: u64 = 119;
const GSP_ERROR: u64 = 120;
const ACTION_CHANGED: u64 = 154;

const RESET: u32 = 1;
/// With `ACTION_CHANGED`, these make the driver ask for a reset.
const FATAL: [u64; 17] = [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 150, 155, 156, 158];

/// The caller holds the state's lock.
pub fn raise(root: &Path, state: &mut State, gpu: usize, instance: Option<u32>, code: u64) -> io::Result<()> {
    let (card, has_action) = (&state.gpus[gpu], events::has_recovery_action(state));
    let address = card.address();
    let address = address.trim_end_matches(".0");
    let reaches_nvml = match code {
        GSP_TIMEOUT | 140 | 143 | ACTION_CHANGED => false,
        // These go to each open channel.
        FELL_OFF_THE_BUS | GSP_ERROR => card.busy || !card.processes.is_empty(),
        _ => true,
    };
    let is_fatal = code == ACTION_CHANGED || instance.is_none() && FATAL.contains(&code);
    let changes_action = has_action && is_fatal && card.recovery_action == 0;

    if code != ACTION_CHANGED {
        let place = instance.map(|id| format!(" GPU-I:{id:02} GPU-CI:00")).unwrap_or_default();
        log(root, &format!("NVRM: Xid (PCI:{address}{place}): {code}, pid=4242, name=python, simulated"))?;
    }
    if changes_action {
        let change = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)";
        log(root, &format!("NVRM: Xid (PCI:{address}): {ACTION_CHANGED}, {change}"))?;
        state.gpus[gpu].recovery_action = RESET;
    }
    let plain = |kind| Event { gpu, kind, code: 0, instance: None };
    let is_unavailable = has_action && [FELL_OFF_THE_BUS, GSP_TIMEOUT].contains(&code);
    state.events.extend(reaches_nvml.then_some(Event { gpu, kind: events::XID, code, instance }));
    state.events.extend(is_unavailable.then(|| plain(events::UNAVAILABLE)));
    state.events.extend(changes_action.then(|| plain(events::RECOVERY_ACTION)));
    Ok(())
}

pub fn log_driver_load(root: &Path, version: &str) -> io::Result<()> {
    log(root, &format!("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release Build"))
}

/// Adds a record, in the form of `/dev/kmsg`.
fn log(root: &Path, message: &str) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(root.join(KERNEL_LOG))?;
    let sequence = fs::read(root.join(KERNEL_LOG))?.iter().filter(|byte| **byte == b'\n').count();
    file.write_all(format!("4,{sequence},{},-;{message}\n", sequence * 1000).as_bytes())
}
