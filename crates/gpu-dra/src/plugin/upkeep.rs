//! Keeps the CDI specs in place, and removes old volumes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use driver_volume::Stamp;
use tokio::sync::watch;

use super::retention::Retention;
use crate::Fatal;
use crate::claims::{ClaimFiles, StateError};
use crate::news::News;
use crate::node::NodeState;

const INTERVAL: Duration = Duration::from_secs(2);

pub struct Upkeep {
    files: Arc<ClaimFiles>,
    retention: Arc<Retention>,
    /// How the base spec looked when the claims' specs were last checked. Whatever empties the CDI
    /// directory takes that file too, so one `stat` stands in for one for each claim.
    restored_at: Option<Stamp>,
    /// The load of the driver at that time.
    restored_for: Option<String>,
    /// The claims that are yet to be checked, or to be tried again.
    due: Vec<String>,
    reported: News,
}

impl Upkeep {
    pub fn new(files: Arc<ClaimFiles>, retention: Arc<Retention>) -> Self {
        Self {
            files,
            retention,
            restored_at: None,
            restored_for: None,
            due: Vec::new(),
            reported: News::default(),
        }
    }

    pub async fn run(mut self, node: watch::Receiver<NodeState>) -> Result<Infallible, Fatal> {
        loop {
            let state = node.borrow().clone();
            self = tokio::task::spawn_blocking(move || self.round(&state)).await?;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    fn round(mut self, state: &NodeState) -> Self {
        let mut failures = Vec::new();
        if let NodeState::Ready(node) = state {
            // An old volume may go only when no new container can get it.
            let synced = self.files.base.sync(node).map_err(Fatal::from);
            failures.extend(synced.and_then(|()| self.retention.collect(node.volume.name())).err());
        }
        failures.extend(self.restore_claims(state).into_iter().map(Fatal::from));
        let failures = failures.iter().map(ToString::to_string).collect();
        self.reported.among(failures).for_each(|failure| tracing::warn!("{failure}"));
        self
    }

    fn restore_claims(&mut self, state: &NodeState) -> Vec<StateError> {
        let driver_load = state.ready().map(|node| node.driver_load.clone());
        if !self.restored_at.as_ref().is_some_and(Stamp::is_current) || self.restored_for != driver_load {
            let stamp = self.files.base.stamp();
            self.due = match self.files.ledger.uids() {
                Ok(uids) => uids,
                Err(error) => return vec![error],
            };
            // An adopted claim's spec can't be written before the first look.
            let has_looked = !matches!(state, NodeState::Unknown);
            (self.restored_at, self.restored_for) = (has_looked.then_some(stamp), driver_load);
        }
        let mut errors = Vec::new();
        self.due.retain(|uid| {
            let Err(error) = self.files.restore(uid, state.ready()) else { return false };
            // What a GPU refuses is left to the janitor's slower pace: each try may interrupt the watch on all.
            let is_the_gpus = matches!(error, StateError::Mig(..) | StateError::Setting(..));
            errors.push(error);
            !is_the_gpus
        });
        errors
    }
}
