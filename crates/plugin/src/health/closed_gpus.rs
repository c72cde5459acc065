//! Probes the faulty GPUs that the health monitor has closed, so that `nvidia-smi -r` can reset them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use node::NodeSnapshot;
use nvidia::{HealthEvent, HealthMonitor, NvmlError, RecoveryAction};
use process::supervisor;

/// How long a round waits for a new probe. A later round collects a slower answer.
const PROMPT_ANSWER: Duration = Duration::from_millis(300);

type Answer = Result<Option<RecoveryAction>, NvmlError>;

#[derive(Default)]
pub struct ClosedGpuProbes {
    /// The scan after which each GPU was last probed.
    probed_after: BTreeMap<String, Instant>,
    /// At most one for each GPU, because a probe that times out logs an XID itself.
    in_flight: BTreeMap<String, Receiver<Answer>>,
}

impl ClosedGpuProbes {
    /// Probes each of the `closed` GPUs once after each scan that shows it. Returns the answers that have arrived.
    pub fn probe(&mut self, closed: &BTreeSet<String>, node: &Arc<NodeSnapshot>) -> Vec<HealthEvent> {
        self.probed_after.retain(|uuid, _| closed.contains(uuid));
        let mut deadline = Instant::now();
        for gpu in node.inventory.gpus.iter().filter(|gpu| closed.contains(&gpu.uuid)) {
            if self.in_flight.contains_key(&gpu.uuid)
                || self.probed_after.get(&gpu.uuid) == Some(&node.scanned_at)
            {
                continue;
            }
            let ((sender, answer), own, scan) = (mpsc::channel(), gpu.clone(), node.clone());
            let probe =
                move || sender.send(HealthMonitor::probe_once(&scan.nvml, &scan.library(), &own)).is_ok();
            if supervisor::spawn_thread("a probe", probe).is_ok() {
                self.probed_after.insert(gpu.uuid.clone(), node.scanned_at);
                self.in_flight.insert(gpu.uuid.clone(), answer);
                deadline = Instant::now() + PROMPT_ANSWER;
            }
        }
        let mut events = Vec::new();
        self.in_flight.retain(|uuid, answer| {
            match answer.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Timeout) => return true,
                // These say nothing about the GPU.
                Err(_) | Ok(Err(NvmlError::Preempted | NvmlError::Busy(_) | NvmlError::Worker(_))) => {}
                Ok(answer) => {
                    events.extend(closed.contains(uuid).then(|| HealthEvent::Probe(uuid.clone(), answer)))
                }
            }
            false
        });
        events
    }
}
