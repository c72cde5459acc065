//! Follows the node on a thread of its own, so that a slow driver delays nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nvidia::Fabric;
use tokio::sync::watch;

use super::retention::Retention;
use crate::claims::ClaimFiles;
use crate::node::{Look, Node, Scanner};

const POLL: Duration = Duration::from_secs(1);
/// Not every fault ends with a change to a file, nor does any file show the fabric. So a look that
/// lacks devices, or has a fabric, is repeated by the clock.
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// The same for what is less urgent: a missing attribute, and a MIG mode switch, which no file shows.
const ROUTINE_LOOK: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum NodeState {
    /// The first look is under way.
    Unknown,
    Unavailable(String),
    /// The base spec has every device of this node.
    Ready(Arc<Node>),
}

pub struct Monitor {
    pub scanner: Scanner,
    pub files: Arc<ClaimFiles>,
    pub retention: Arc<Retention>,
}

impl Monitor {
    /// The thread ends with the process.
    pub fn start(self) -> std::io::Result<watch::Receiver<NodeState>> {
        let (states, receiver) = watch::channel(NodeState::Unknown);
        std::thread::Builder::new().name("monitor".into()).spawn(move || self.run(&states))?;
        Ok(receiver)
    }

    fn run(&self, states: &watch::Sender<NodeState>) {
        let (ledger, mut reported, mut retry) = (&self.files.ledger, Vec::new(), POLL);
        loop {
            let changes = ledger.partition_changes();
            let Look { node, mut warnings, freshness } = self.scanner.look();
            let node = node.map_err(|cause| cause.to_string());
            let node =
                node.and_then(|node| ledger.complete(node).map(Arc::new).map_err(|cause| cause.to_string()));
            if ledger.partition_changes() != changes {
                continue;
            }
            let state = node.and_then(|node| self.adopt(node));

            let wait = next_look(state.as_deref().ok(), &mut retry);
            warnings.extend(state.as_ref().err().map(|reason| format!("no GPU is offered: {reason}")));
            let fabric = state.iter().map(|node| &node.inventory.fabric);
            warnings.extend(
                fabric
                    .filter(|fabric| matches!(fabric, Fabric::Starting | Fabric::Broken(_)))
                    .map(Fabric::to_string),
            );
            let renamed = state.iter().flat_map(|node| &node.holdings.renamed);
            warnings
                .extend(renamed.map(|gpu| {
                    format!("{gpu} is not offered while a claim holds it under its earlier name")
                }));
            warnings
                .iter()
                .filter(|warning| !reported.contains(*warning))
                .for_each(|warning| tracing::warn!("{warning}"));
            reported = warnings;
            states.send_replace(state.map_or_else(NodeState::Unavailable, NodeState::Ready));

            let taken = Instant::now();
            std::thread::sleep(POLL);
            while self.scanner.is_fresh(&freshness)
                && ledger.partition_changes() == changes
                && taken.elapsed() < wait
            {
                std::thread::sleep(POLL);
            }
        }
    }

    fn adopt(&self, node: Arc<Node>) -> Result<Arc<Node>, String> {
        tracing::debug!(gpus = node.inventory.gpus.len(), volume = node.volume.name(), "looked at the node");
        self.retention.revive(node.volume.name());
        self.files.base.sync(&node).map(|()| node).map_err(|cause| cause.to_string())
    }
}

/// How long a look stands if nothing is seen to change.
fn next_look(node: Option<&Node>, retry: &mut Duration) -> Duration {
    let complete = node.filter(|n| {
        !n.inventory.lacks_devices && !n.inventory.gpus.is_empty() && n.holdings.renamed.is_empty()
    });
    let Some(Node { inventory, .. }) = complete else {
        return std::mem::replace(retry, LONGEST_RETRY.min(*retry * 2));
    };
    *retry = POLL;
    if inventory.fabric != Fabric::Absent {
        return LONGEST_RETRY;
    }
    if inventory.problems.is_empty() && !inventory.gpus.iter().any(|gpu| gpu.mig.supported) {
        Duration::MAX
    } else {
        ROUTINE_LOOK
    }
}
