//! What no call of the kubelet's will do: finishing releases, and finding damaged and abandoned claims.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::partitions::Partitioner;
use super::{Preparer, StateError};

const RELEASE_RETRY: Duration = Duration::from_secs(2);
/// For a release that the other pod of a rollout has left.
const PEER_POLL: Duration = Duration::from_secs(10);
/// A prepare does not wait for this: it looks at once at the claim that is in its way.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

impl Preparer {
    /// For the owner.
    pub async fn tidy_up(self: Arc<Self>) -> Infallible {
        let releases = async {
            let mut changes = self.files.ledger.own_changes();
            loop {
                let ended = self.files.ledger.ended().unwrap_or_default();
                if ended.is_empty() {
                    let _ = timeout(PEER_POLL, changes.changed()).await;
                    continue;
                }
                // Each apart, so that a hung GPU delays no other. The claim's lock keeps them from piling up.
                for uid in ended {
                    let preparer = self.clone();
                    tokio::spawn(async move { preparer.finish_release(&uid).await });
                }
                sleep(RELEASE_RETRY).await;
            }
        };
        let sweeps = async {
            let _ = self.node().await;
            let mut driver_load = None;
            loop {
                // An earlier plugin may have left some unwritten, and a reload gives partitions new UUIDs.
                let now = Some(self.files.kernel.driver_load());
                if std::mem::replace(&mut driver_load, now) != driver_load {
                    self.statuses.add(self.files.ledger.uids().unwrap_or_default());
                }
                if let Err(error) = self.sweep().await {
                    tracing::warn!("cannot check the claims: {error}");
                }
                sleep(SWEEP_INTERVAL).await;
            }
        };
        tokio::select! { never = releases => never, never = sweeps => never }
    }

    async fn sweep(&self) -> Result<(), crate::Fatal> {
        let (files, state) = (self.files.clone(), self.node.borrow().clone());
        let mend = move || -> Result<_, StateError> {
            files.ledger.remove_leftovers()?;
            let uids = files.ledger.uids()?;
            for error in uids.iter().filter_map(|uid| files.restore(uid, state.ready()).err()) {
                tracing::warn!("{error}");
            }
            Ok(uids)
        };
        let uids = tokio::task::spawn_blocking(mend).await??;
        if !uids.is_empty()
            && let Some(running_pods) = self.running_pods().await
        {
            for uid in uids {
                self.release_if_abandoned(&uid, &running_pods).await;
                tokio::task::yield_now().await;
            }
        }
        self.files.ledger.conclude_takeover()?;

        let (files, state) = (self.files.clone(), self.node.borrow().clone());
        let restore = move || {
            // One GPU's refusal must not keep the others from being restored.
            let stopped = files.stop_stray_daemons();
            let Some(node) = state.ready() else { return stopped };
            let settled = files.ledger.settle_all(node);
            stopped
                .and(settled)
                .and(Partitioner::new(&files.ledger, &files.kernel, node).restore_idle_modes())
        };
        Ok(tokio::task::spawn_blocking(restore).await??)
    }
}
