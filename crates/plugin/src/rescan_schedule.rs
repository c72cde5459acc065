//! When the monitor looks at the node again, if nothing is seen to change.
//!
//! A look starts NVML, which wakes every GPU, so a node at rest goes without.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use model::faults::Faults;
use node::NodeSnapshot;
use nvidia::{Fabric, Inventory};
use tokio::sync::watch;

/// Between two checks of the node's files. Changes come in runs, so the pause grows with the last look's age.
pub const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Not every fault ends with a change to a file. So a look that lacks devices, or has an unhealthy GPU, is
/// repeated by the clock.
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// The same for a look that lacks only a detail, and for partitions, which can be cut anew under the same IDs.
const ROUTINE_SCAN: Duration = Duration::from_secs(60);
/// No file shows the fabric, or a switch of MIG mode. The health watch confirms both, if it runs.
const FABRIC_TRUST: Duration = Duration::from_secs(15);
const MIG_MODE_TRUST: Duration = Duration::from_secs(60);
/// For whatever else a GPU may come to say, such as that a link is down.
const LONGEST_LIFE: Duration = Duration::from_secs(3600);

const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(SHORTEST_PAUSE)
    .with_max_delay(LONGEST_RETRY)
    .without_max_times();

pub struct RescanSchedule {
    confirmed_at: watch::Receiver<Instant>,
    scanned_at: Instant,
    /// How long the look stands at most.
    life: Duration,
    /// How long it stands without a confirmation.
    trust: Duration,
    retries: ExponentialBackoff,
}

impl RescanSchedule {
    pub fn new(confirmed_at: watch::Receiver<Instant>) -> Self {
        let (life, trust) = Default::default();
        Self { confirmed_at, scanned_at: Instant::now(), life, trust, retries: RETRIES.build() }
    }

    pub fn note_scan(&mut self, begun: Instant, node: Option<&NodeSnapshot>, faults: &Faults) {
        let complete = node.filter(|node| {
            !node.inventory.lacks_devices
                && !node.inventory.gpus.is_empty()
                && node.holdings.renamed.is_empty()
                && node.holdings.unreadable.is_empty()
        });
        self.scanned_at = begun;
        let Some(NodeSnapshot { inventory, unregistered, .. }) = complete else {
            self.life = self.retries.next().unwrap_or(LONGEST_RETRY);
            self.trust = self.life;
            return;
        };
        self.retries = RETRIES.build();
        self.life = match inventory {
            _ if faults.iter().any(|fault| inventory.gpu(&fault.location.gpu).is_some()) => LONGEST_RETRY,
            // A fabric manager that starts later may have FABRIC_MODE=1, which changes nothing in NVML.
            _ if !unregistered.is_empty() => LONGEST_RETRY,
            _ if !inventory.problems.is_empty() => ROUTINE_SCAN,
            _ if inventory.gpus.iter().any(|gpu| !gpu.mig.instances.is_empty()) => ROUTINE_SCAN,
            _ => LONGEST_LIFE,
        };
        self.trust = trust_in(inventory);
    }

    /// Until the next check of the files. `None` if a look is due.
    pub fn pause(&self) -> Option<Duration> {
        let trusted_from = self.scanned_at.max(*self.confirmed_at.borrow());
        let due = (trusted_from + self.trust).min(self.scanned_at + self.life);
        let pause = (self.scanned_at.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        due.checked_duration_since(Instant::now()).map(|left| left.min(pause))
    }
}

fn trust_in(inventory: &Inventory) -> Duration {
    match inventory {
        _ if inventory.fabric != Fabric::Absent || inventory.gpus.iter().any(|gpu| gpu.has_fabric) => {
            FABRIC_TRUST
        }
        _ if inventory.gpus.iter().any(|gpu| gpu.mig.supported) => MIG_MODE_TRUST,
        _ => LONGEST_LIFE,
    }
}

/// How often the health watch should confirm a look. It gets to that only after a pulse.
pub fn confirmation_interval(inventory: &Inventory) -> Duration {
    trust_in(inventory) * 2 / 3
}
