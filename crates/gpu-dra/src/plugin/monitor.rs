//! Follows the node on a thread of its own, so that a slow driver delays nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::retention::Retention;
use crate::claims::ClaimFiles;
use crate::node::{Look, Node, Scanner};

const POLL: Duration = Duration::from_secs(1);
/// Not every fault ends with a change to a file, so an imperfect look is also repeated by the clock.
const LONGEST_RETRY: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub enum NodeState {
    /// The first look is under way.
    Unknown,
    Unavailable(String),
    /// The base spec has every device of this node.
    Ready(Arc<Node>),
}

/// The thread ends with the process.
pub fn start(
    scanner: Scanner,
    files: Arc<ClaimFiles>,
    retention: Arc<Retention>,
) -> std::io::Result<watch::Receiver<NodeState>> {
    let (states, receiver) = watch::channel(NodeState::Unknown);
    std::thread::Builder::new().name("monitor".into()).spawn(move || {
        let (mut reported, mut retry) = (Vec::new(), POLL);
        loop {
            let Look { node, mut warnings, freshness } = scanner.look();
            let state = node.map_err(|cause| cause.to_string()).and_then(|node| {
                let node = Arc::new(node);
                retention.revive(node.volume.name());
                files.base.sync(&node).map(|()| node).map_err(|cause| cause.to_string())
            });
            let is_perfect = state
                .as_ref()
                .is_ok_and(|node| node.inventory.problems.is_empty() && !node.inventory.gpus.is_empty());
            match &state {
                Ok(node) => tracing::debug!(
                    gpus = node.inventory.gpus.len(),
                    volume = node.volume.name(),
                    "looked at the node"
                ),
                Err(reason) => warnings.push(format!("no GPU is offered: {reason}")),
            }
            warnings
                .iter()
                .filter(|warning| !reported.contains(*warning))
                .for_each(|warning| tracing::warn!("{warning}"));
            reported = warnings;
            states.send_replace(state.map_or_else(NodeState::Unavailable, NodeState::Ready));

            let due = (!is_perfect).then(|| Instant::now() + retry);
            retry = if is_perfect { POLL } else { LONGEST_RETRY.min(retry * 2) };
            std::thread::sleep(POLL);
            while scanner.is_fresh(&freshness) && due.is_none_or(|due| Instant::now() < due) {
                std::thread::sleep(POLL);
            }
        }
    })?;
    Ok(receiver)
}
