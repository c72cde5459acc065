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
use crate::cli::{NodeOptions, Shares};
use crate::devices::{Site, Use, gpu_name, make_shareable, sort_for_packing};
use crate::faults::Faults;
use crate::layout::Layout;
use crate::news::News;
use crate::node::{Node, NodeState};
use crate::rivals::DevicePlugins;

/// For what no channel announces: device plugins, and which NVLink groups are in use.
const POLL: Duration = Duration::from_secs(3);
/// For a device plugin that began to listen long after it made its socket.
const QUIET_POLL: Duration = Duration::from_secs(60);

pub struct Offering {
    pub policy: Policy,
    pub shares: Shares,
    /// Where to look for device plugins, unless they are to be ignored.
    pub rivals_on: Option<NodeOptions>,
}

/// What is polled.
#[derive(Default, PartialEq)]
struct Others {
    device_plugins: DevicePlugins,
    /// Why they can't be looked for.
    failure: Option<String>,
    /// The GPUs that have a holder. It is left empty where that can't change their order.
    held: BTreeSet<String>,
    /// Where there is nothing else to follow, this tells when to look again.
    quiet: Option<Stamp>,
}

impl Offering {
    pub async fn run(
        self,
        preparer: &Preparer,
        pool: watch::Sender<Option<Pool>>,
    ) -> Result<Infallible, Fatal> {
        let (mut states, mut faults) = (preparer.node.clone(), preparer.faults.clone());
        let (mut metadata, mut rivalries) = (preparer.own_node.metadata.clone(), News::default());
        loop {
            // One state for both, or a node that has just become ready would be offered with no look for rivals.
            let state = states.borrow_and_update().clone();
            let others = self.others(&state, preparer).await?;
            let layout = metadata
                .borrow_and_update()
                .as_ref()
                .map(|node| self.policy.layout(&node.annotations).unwrap_or_default());
            let known = faults.borrow_and_update().clone();
            let wanted = match (&state, layout) {
                (NodeState::Unknown, _) | (_, None) => None,
                (NodeState::Unavailable(_) | NodeState::Maintenance(_), _) => Some(Pool::default()),
                (NodeState::Ready(node), Some(layout)) => Some(self.pool(node, &known, &layout, &others)),
            };
            pool.send_if_modified(|current| std::mem::replace(current, wanted) != *current);

            let gpus = state.ready().into_iter().flat_map(|node| &node.inventory.gpus);
            let contested = gpus.filter_map(|gpu| {
                let rivalry = others.device_plugins.rivalry(gpu)?;
                Some(format!("{} is not offered: {rivalry}. Keep the device plugin off this node, and let its pods end", gpu_name(gpu)))
            });
            let unknown = others.failure.iter().map(|cause| format!("a device plugin would go unnoticed, since the kubelet's device-plugins directory can't be listed: {cause}"));
            rivalries
                .among(contested.chain(unknown).collect())
                .for_each(|message| preparer.files.events.warn("DevicePluginRunning", message));
            drop(state);

            tokio::select! {
                changed = states.changed() => changed.map_err(|_| "the node's monitor has stopped")?,
                changed = metadata.changed() => changed?,
                Ok(()) = faults.changed() => {}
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
        let NodeState::Ready(node) = state.clone() else { return Ok(Others::default()) };
        let (rivals_on, ledger) = (self.rivals_on.clone(), preparer.files.ledger.clone());
        // Moving a GPU that is cut on demand would rewrite every slice.
        let has_order = !self.policy.on_demand;
        let look = move || {
            let gpus = node.inventory.gpus.iter();
            let groups: BTreeSet<_> = gpus.clone().filter_map(|gpu| gpu.nvlink_group.as_ref()).collect();
            let follows_holders = has_order && groups.len() > 1;
            let is_held =
                |uuid: &String| follows_holders && ledger.holders(uuid).is_ok_and(|all| !all.is_empty());
            let stamp = rivals_on.as_ref().map(DevicePlugins::stamp).unwrap_or_default();
            let found =
                rivals_on.map_or_else(|| Ok(DevicePlugins::default()), |host| DevicePlugins::on(&host));
            let is_quiet =
                !follows_holders && found.as_ref().is_ok_and(|found| *found == DevicePlugins::default());
            Others {
                quiet: is_quiet.then_some(stamp),
                failure: found.as_ref().err().map(ToString::to_string),
                device_plugins: found.unwrap_or_default(),
                held: gpus.map(|gpu| gpu.uuid.clone()).filter(is_held).collect(),
            }
        };
        Ok(tokio::task::spawn_blocking(look).await?)
    }

    /// A GPU that does not answer stays in the pool only with a taint that says so.
    fn pool<'a>(&self, node: &'a Node, faults: &Faults, layout: &Layout, others: &Others) -> Pool {
        let is_tainted_whole = |uuid: &str| faults.iter().any(|fault| fault.site == Site::whole(uuid));
        let tainted = node.unresponsive.iter().filter(|gpu| is_tainted_whole(&gpu.uuid));
        let mut gpus: Vec<_> = node.inventory.gpus.iter().chain(tainted).collect();
        sort_for_packing(&mut gpus, &others.held);
        let usage = |gpu: &'a nvidia::Gpu| match others.device_plugins.rivalry(gpu) {
            Some(_) => (gpu, Use::Withdrawn),
            None if node.unregistered.contains_key(&gpu.uuid) => (gpu, Use::Withdrawn),
            None => (gpu, self.policy.usage(layout, gpu)),
        };
        let mut pool =
            node.catalogue().pool(&Vec::from_iter(gpus.into_iter().map(usage)), |site| faults.taints(site));
        pool.retain(|device| {
            make_shareable(device, self.shares);
            true
        });
        pool
    }
}
