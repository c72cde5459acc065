//! Decides when to rescan the node if no change has been noticed.
//!
//! A scan starts NVML, which wakes every GPU, so an idle node is scanned as rarely as possible.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use model::faults::Faults;
use node::NodeSnapshot;
use nvidia::{Fabric, Inventory};
use tokio::sync::watch;

/// The pause between checks of the node's files. Changes come in bursts, so the pause grows with the last scan's age.
pub const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A recovery does not always change a file, so a scan that lacks devices or has an unhealthy GPU is repeated at least
/// this often.
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// The rescan interval if a scan lacks only a detail, or has MIG partitions, which can be recreated with the same IDs.
const ROUTINE_SCAN: Duration = Duration::from_secs(60);
/// How long the scanned fabric state and MIG mode are trusted, since no file shows a change to either. The health
/// monitor, if it runs, extends that time by confirming both.
const FABRIC_TRUST: Duration = Duration::from_secs(15);
const MIG_MODE_TRUST: Duration = Duration::from_secs(60);
/// The longest time between scans. It catches any other change that a GPU reports, such as a link going down.
const LONGEST_LIFE: Duration = Duration::from_secs(3600);

const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(SHORTEST_PAUSE)
    .with_max_delay(LONGEST_RETRY)
    .without_max_times();

pub struct RescanSchedule {
    confirmed_at: watch::Receiver<Instant>,
    scanned_at: Instant,
    /// How long the last scan is valid at most.
    life: Duration,
    /// How long the last scan is valid without a confirmation from the health monitor.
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

    /// Returns the pause until the next check of the node's files, or `None` if a scan is due.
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

/// How often the health monitor should confirm a scan. This leaves a margin, since it confirms only after a probe.
pub fn confirmation_interval(inventory: &Inventory) -> Duration {
    trust_in(inventory) * 2 / 3
}
