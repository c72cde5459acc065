//! Keeps the CDI specs in place, and removes old volumes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use driver_volume::Stamp;
use model::LogOnce;
use model::faults::Faults;
use node::NodeState;
use node::device_plugins::DevicePlugins;
use prepare::Context;
use process::Fatal;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::retention::Retention;

const INTERVAL: Duration = Duration::from_secs(2);
/// The interval while nothing is left to do, and the node and the base spec stay unchanged.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);

/// What a claim's spec depends on besides its record.
#[derive(Default, PartialEq)]
struct SpecInputs {
    faults: Faults,
    device_plugins: Option<DevicePlugins>,
    driver_load: Option<String>,
    unregistered: BTreeMap<String, String>,
}

pub struct SpecKeeper {
    context: Arc<Context>,
    retention: Arc<Retention>,
    /// The base spec's stamp when the claims' specs were last checked. Anything that empties the CDI directory removes
    /// the base spec too, so one `stat` of that file replaces a `stat` for each claim.
    restored_at: Option<Stamp>,
    restored_for: SpecInputs,
    /// The claims that are yet to be checked, or to be tried again.
    due: Vec<String>,
    reported: LogOnce,
}

impl SpecKeeper {
    pub fn new(context: Arc<Context>, retention: Arc<Retention>) -> Self {
        Self {
            context,
            retention,
            restored_at: None,
            restored_for: SpecInputs::default(),
            due: Vec::new(),
            reported: LogOnce::default(),
        }
    }

    pub async fn run(mut self, mut node: watch::Receiver<NodeState>) -> Result<Infallible, Fatal> {
        loop {
            let state = node.borrow_and_update().clone();
            let is_idle;
            (is_idle, self) = tokio::task::spawn_blocking(move || (self.round(&state), self)).await?;
            let due = Instant::now() + if is_idle { IDLE_INTERVAL } else { Duration::ZERO };
            sleep(INTERVAL).await;
            while Instant::now() < due
                && !node.has_changed()?
                && self.has_same_base_spec()
                && *self.context.faults.borrow() == self.restored_for.faults
                && self.device_plugins() == self.restored_for.device_plugins
            {
                sleep(INTERVAL).await;
            }
        }
    }

    fn device_plugins(&self) -> Option<DevicePlugins> {
        self.context.device_plugins.as_ref()?.latest()
    }

    fn has_same_base_spec(&self) -> bool {
        self.restored_at.as_ref().is_some_and(Stamp::is_current)
    }

    /// Restores the specs and removes old volumes. Returns true if nothing is left to do.
    fn round(&mut self, state: &NodeState) -> bool {
        let (mut failures, mut has_old_volumes) = (Vec::new(), false);
        if let NodeState::Ready(node) = state {
            // Sync the base spec first: an old volume may be removed only when no new container can get it.
            let synced = self.context.base.sync(node).map_err(Fatal::from);
            match synced.and_then(|()| self.retention.collect(node.volume.name())) {
                Ok(any_is_left) => has_old_volumes = any_is_left,
                Err(failure) => failures.push(failure),
            }
        }
        // If the base spec has changed, check again soon: the new stamp may be taken after the file has vanished again.
        let is_undisturbed = self.has_same_base_spec();
        failures.extend(self.restore_claims(state).into_iter().map(Fatal::from));
        let is_idle = is_undisturbed && failures.is_empty() && self.due.is_empty() && !has_old_volumes;
        let failures = failures.iter().map(ToString::to_string).collect();
        self.reported.new_messages(failures).for_each(|failure| tracing::warn!("{failure}"));
        is_idle
    }

    fn restore_claims(&mut self, state: &NodeState) -> Vec<prepare::Error> {
        let inputs = SpecInputs {
            faults: self.context.faults.borrow().clone(),
            device_plugins: self.device_plugins(),
            driver_load: state.ready().map(|node| node.driver_load.clone()),
            unregistered: state.ready().map(|node| node.unregistered.clone()).unwrap_or_default(),
        };
        if !self.has_same_base_spec() || self.restored_for != inputs {
            let stamp = self.context.base.stamp();
            self.due = match self.context.store.claims.uids() {
                Ok(uids) => uids,
                Err(error) => return vec![error.into()],
            };
            // An adopted claim's spec can't be written before the first scan, so keep no stamp until then.
            let has_scanned = !matches!(state, NodeState::Unknown);
            (self.restored_at, self.restored_for) = (has_scanned.then_some(stamp), inputs);
        }
        let mut errors = Vec::new();
        self.due.retain(|uid| {
            let error = match prepare::restore(&self.context, uid, state.ready()) {
                Ok(is_done) => return !is_done,
                Err(error) => error,
            };
            // Leave GPU errors to the janitor, which retries less often: each try may interrupt the health monitor on all
            // GPUs.
            let is_gpu_error = matches!(error, prepare::Error::Gpu(_));
            errors.push(error);
            !is_gpu_error
        });
        errors
    }
}
