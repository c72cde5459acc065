//! The pool to publish, as a function of the node's state, its faults, its holders and the operator's wishes.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use driver_volume::Stamp;
use kubelet_plugin::Pool;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::layouts::Policy;
use crate::Fatal;
use crate::claims::Preparer;
use crate::cli::Shares;
use crate::device_plugins::DevicePlugins;
use crate::devices::{DeviceLocation, Use, gpu_name, make_shareable, sort_for_packing};
use crate::faults::{Checked, Faults};
use crate::layout::Layout;
use crate::log_once::LogOnce;
use crate::node::{NodeSnapshot, NodeState};
use crate::overrides::{DEVICE_PLUGIN, NodeOverrides};

/// For what no channel announces: device plugins, and which NVLink groups are in use.
const POLL: Duration = Duration::from_secs(3);
/// For a device plugin that began to listen long after it made its socket.
const QUIET_POLL: Duration = Duration::from_secs(60);

pub struct PoolBuilder {
    pub policy: Policy,
    pub shares: Shares,
    /// How long a device plugin must be away to count as gone.
    pub device_plugin_grace: Duration,
    pub overrides: watch::Receiver<Option<NodeOverrides>>,
}

/// What is polled.
#[derive(Default, PartialEq)]
struct Others {
    device_plugins: DevicePlugins,
    /// The GPUs that have a holder. It is left empty where that can't change their order.
    held: BTreeSet<String>,
    /// Where there is nothing else to follow, this tells when to look again.
    quiet: Option<Stamp>,
}

impl PoolBuilder {
    pub async fn run(
        self,
        preparer: &Preparer,
        pool: watch::Sender<Option<Pool>>,
    ) -> Result<Infallible, Fatal> {
        let (mut states, mut faults) = (preparer.node.clone(), preparer.files.faults.clone());
        let (mut checks, mut overrides) = (preparer.checked.clone(), self.overrides.clone());
        let (mut metadata, mut conflicts) = (preparer.own_node.metadata.clone(), LogOnce::default());
        loop {
            // One state for both, or a node that has just become ready would be offered with no look for rivals.
            let state = states.borrow_and_update().clone();
            overrides.mark_unchanged();
            let others = self.others(&state, preparer).await?;
            let layout = metadata
                .borrow_and_update()
                .as_ref()
                .map(|node| self.policy.layout(&node.annotations).unwrap_or_default());
            // In this order, since a GPU counts as checked only after its faults are known.
            let (checked, known) = (checks.borrow_and_update().clone(), faults.borrow_and_update().clone());
            let wanted = match (&state, layout) {
                (NodeState::Unknown, _) | (_, None) => None,
                (NodeState::Unavailable(_) | NodeState::Maintenance(_), _) => Some(Pool::default()),
                (NodeState::Ready(node), Some(layout)) => {
                    Some(self.pool(node, &known, &checked, &layout, &others))
                }
            };
            pool.send_if_modified(|current| std::mem::replace(current, wanted) != *current);

            let gpus = state.ready().into_iter().flat_map(|node| &node.inventory.gpus);
            let contested = gpus.filter_map(|gpu| {
                let conflict = others.device_plugins.conflict(gpu)?;
                Some(format!("{} is not offered: {conflict}. Take the device plugin off this node, label the node {DEVICE_PLUGIN}=false, and let its pods end", gpu_name(gpu)))
            });
            conflicts
                .new_among(contested.collect())
                .for_each(|message| preparer.files.events.warn("DevicePluginRunning", message));
            drop(state);

            tokio::select! {
                changed = states.changed() => changed.map_err(|_| "the node's monitor has stopped")?,
                changed = metadata.changed() => changed?,
                Ok(()) = faults.changed() => {}
                Ok(()) = checks.changed() => {}
                Ok(()) = overrides.changed() => {}
                changed = self.change_from(&others, preparer) => changed?,
            }
        }
    }

    async fn change_from(&self, known: &Others, preparer: &Preparer) -> Result<(), Fatal> {
        let mut since = Instant::now();
        loop {
            sleep(POLL).await;
            if known.quiet.as_ref().is_some_and(Stamp::is_current) && since.elapsed() < QUIET_POLL {
                continue;
            }
            since = Instant::now();
            let state = preparer.node.borrow().clone();
            if self.others(&state, preparer).await? != *known {
                return Ok(());
            }
        }
    }

    async fn others(&self, state: &NodeState, preparer: &Preparer) -> Result<Others, Fatal> {
        let (finder, ledger) = (preparer.files.device_plugins.clone(), preparer.files.ledger.clone());
        let NodeState::Ready(node) = state.clone() else {
            finder.inspect(|finder| finder.note_no_driver());
            return Ok(Others::default());
        };
        let grace = self.device_plugin_grace;
        // Moving a GPU that is cut on demand would rewrite every slice.
        let has_order = !self.policy.on_demand;
        let look = move || {
            let gpus = node.inventory.gpus.iter();
            let groups: BTreeSet<_> = gpus.clone().filter_map(|gpu| gpu.nvlink_group.as_ref()).collect();
            let follows_holders = has_order && groups.len() > 1;
            let is_held =
                |uuid: &String| follows_holders && ledger.holders(uuid).is_ok_and(|all| !all.is_empty());
            let stamp = finder.as_ref().map(|finder| finder.stamp()).unwrap_or_default();
            let found = finder.map(|finder| finder.follow(grace)).unwrap_or_default();
            Others {
                quiet: (!follows_holders && found == DevicePlugins::default()).then_some(stamp),
                device_plugins: found,
                held: gpus.map(|gpu| gpu.uuid.clone()).filter(is_held).collect(),
            }
        };
        Ok(tokio::task::spawn_blocking(look).await?)
    }

    /// A GPU that does not answer stays in the pool only with a taint that says so.
    fn pool<'a>(
        &self,
        node: &'a NodeSnapshot,
        faults: &Faults,
        checked: &Checked,
        layout: &Layout,
        others: &Others,
    ) -> Pool {
        let is_tainted_whole =
            |uuid: &str| faults.iter().any(|fault| fault.location == DeviceLocation::whole(uuid));
        let tainted = node.unresponsive.iter().filter(|gpu| is_tainted_whole(&gpu.uuid));
        let mut gpus: Vec<_> = node.inventory.gpus.iter().chain(tainted).collect();
        sort_for_packing(&mut gpus, &others.held);
        let usage = |gpu: &'a nvidia::Gpu| match others.device_plugins.conflict(gpu) {
            Some(_) => (gpu, Use::Withdrawn),
            None if !checked.covers(&gpu.uuid) && !is_tainted_whole(&gpu.uuid) => (gpu, Use::Withdrawn),
            None if node.unregistered.contains_key(&gpu.uuid) => (gpu, Use::Withdrawn),
            None => (gpu, self.policy.usage(layout, gpu)),
        };
        let mut pool = node
            .catalogue()
            .pool(&Vec::from_iter(gpus.into_iter().map(usage)), |location| faults.taints(location));
        pool.retain(|device| {
            make_shareable(device, self.shares);
            true
        });
        pool
    }
}
