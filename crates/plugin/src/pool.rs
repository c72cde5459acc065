//! Computes the pool to publish from the node's state, its faults, the claims that hold GPUs and the Node's overrides.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use api::cluster::withheld::{Withheld, WithheldGpu};
use driver_volume::Stamp;
use kubelet_plugin::{NodeMetadata, Pool};
use model::LogOnce;
use model::devices::{self, Bus, Catalogue, DeviceLocation, Use, gpu_name, make_shareable, sort_for_packing};
use model::faults::{Checked, Faults};
use model::layout::Verdict;
use model::overrides::{DEVICE_PLUGIN, NodeOverrides};
use node::device_plugins::DevicePlugins;
use node::{NodeSnapshot, NodeState};
use prepare::Context;
use process::Fatal;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::operations::{Operation, layout_of};
use crate::settings::Settings;
use crate::upgrade_spread::{UpgradeSpread, WAITING};
use crate::withheld::{Lister, Sources, UNCHECKED, Withdrawals};

/// How often to poll what no channel announces: device plugins, and which NVLink groups are in use.
const POLL: Duration = Duration::from_secs(3);
/// How often to poll even if no file has changed. A device plugin may start listening long after creating its socket.
const QUIET_POLL: Duration = Duration::from_secs(60);

pub struct PoolBuilder<'s> {
    pub settings: &'s Settings,
    pub operations: &'s [Arc<dyn Operation>],
    pub overrides: watch::Receiver<Option<NodeOverrides>>,
    /// Tells when an operation has become due or is done.
    pub replanned: watch::Receiver<()>,
    /// Gets the GPUs that each pool leaves out or taints.
    pub withheld: watch::Sender<Option<Vec<WithheldGpu>>>,
}

/// The pool's inputs that have to be polled.
#[derive(Default, PartialEq)]
struct PolledInputs {
    device_plugins: DevicePlugins,
    /// The GPUs that a claim holds. Left empty if holders can't affect what is published, or in which order.
    held: BTreeSet<String>,
    /// Set if there is no device plugin or holder to follow. Polls are then skipped until this stamp is out of date.
    quiet: Option<Stamp>,
}

impl PoolBuilder<'_> {
    pub async fn run(
        self,
        context: &Context,
        pool: watch::Sender<Option<Pool>>,
    ) -> Result<Infallible, Fatal> {
        let (mut states, mut faults) = (context.states.clone(), context.faults.clone());
        let (mut checks, mut overrides) = (context.checked.clone(), self.overrides.clone());
        let (mut metadata, mut conflicts) = (context.own_node.metadata.clone(), LogOnce::default());
        let (mut replanned, mut buses) = (self.replanned.clone(), context.buses.clone());
        let mut lister = Lister::default();
        let mut spread = UpgradeSpread::new(context.store.published_driver.clone(), &context.node_name);
        loop {
            // Use one state for the poll and the pool. Otherwise a node that has just become ready could be published
            // without a check for device plugins.
            let state = states.borrow_and_update().clone();
            overrides.mark_unchanged();
            let bus = buses.borrow_and_update().clone();
            let polled = self.polled(&state, context).await?;
            let latest = metadata.borrow_and_update().clone();
            // Read `checks` before `faults`, since a GPU counts as checked only after its faults are known.
            let (checked, known) = (checks.borrow_and_update().clone(), faults.borrow_and_update().clone());
            let ready = state.ready().zip(latest.as_ref());
            let mut withdrawals = ready
                .map(|(node, latest)| self.withdrawals(node, &known, &checked, latest, &polled))
                .unwrap_or_default();
            let count_devices = || {
                let all =
                    |(node, latest)| self.pool(node, &bus, &known, &Withdrawals::new(), latest, &polled);
                ready.map_or(0, |ready| all(ready).all_devices().count())
            };
            let node = ready.map(|(node, _)| node);
            let turn =
                spread.wait(node.and_then(|node| node.inventory.driver_version.as_deref()), count_devices);
            for gpu in node.filter(|_| turn.is_some()).into_iter().flat_map(|node| node.known_gpus()) {
                withdrawals.entry(gpu.uuid.clone()).or_insert((Withheld::Maintenance, WAITING.into()));
            }
            let wanted = match (&state, &latest) {
                (NodeState::Unknown, _) | (_, None) => None,
                (NodeState::Maintenance(_), _) => Some(Pool::default()),
                (NodeState::Unavailable(_), _) => {
                    let taints = |location: &DeviceLocation| known.taints(context.store.driver, location);
                    Some(devices::pool(
                        Catalogue { bus: &bus, ..Default::default() },
                        &[],
                        &polled.held,
                        &[],
                        taints,
                    ))
                }
                (NodeState::Ready(node), Some(latest)) => {
                    Some(self.pool(node, &bus, &known, &withdrawals, latest, &polled))
                }
            };
            let withheld =
                wanted.as_ref().zip(latest.as_ref()).map(|(pool, NodeMetadata { annotations, .. })| {
                    let (kernel, state, bus, faults, withdrawals) =
                        (&context.kernel, &state, &*bus, &known, &withdrawals);
                    lister.list(&Sources { kernel, state, bus, faults, pool, withdrawals, annotations })
                });
            self.withheld.send_if_modified(|current| std::mem::replace(current, withheld) != *current);
            pool.send_if_modified(|current| std::mem::replace(current, wanted) != *current);

            let gpus = state.ready().into_iter().flat_map(|node| &node.inventory.gpus);
            let contested = gpus.filter_map(|gpu| {
                let conflict = polled.device_plugins.conflict(gpu)?;
                Some(format!("{} is not published: {conflict}. Take the device plugin off this node, label the node {DEVICE_PLUGIN}=false, and let its pods end", gpu_name(gpu)))
            });
            conflicts
                .new_messages(contested.collect())
                .for_each(|message| context.events.warn("DevicePluginRunning", message));
            drop(state);

            tokio::select! {
                changed = states.changed() => changed.map_err(|_| "the node's monitor has stopped")?,
                changed = metadata.changed() => changed?,
                Ok(()) = faults.changed() => {}
                Ok(()) = checks.changed() => {}
                Ok(()) = buses.changed() => {}
                Ok(()) = overrides.changed() => {}
                Ok(()) = replanned.changed() => {}
                () = sleep_until(turn.unwrap_or_else(Instant::now)), if turn.is_some() => {}
                changed = self.change_from(&polled, context) => changed?,
            }
        }
    }

    async fn change_from(&self, known: &PolledInputs, context: &Context) -> Result<(), Fatal> {
        let mut since = Instant::now();
        loop {
            sleep(POLL).await;
            if known.quiet.as_ref().is_some_and(Stamp::is_current) && since.elapsed() < QUIET_POLL {
                continue;
            }
            since = Instant::now();
            let state = context.states.borrow().clone();
            if self.polled(&state, context).await? != *known {
                return Ok(());
            }
        }
    }

    async fn polled(&self, state: &NodeState, context: &Context) -> Result<PolledInputs, Fatal> {
        let (finder, store) = (context.device_plugins.clone(), context.store.clone());
        let NodeState::Ready(node) = state.clone() else {
            finder.inspect(|finder| finder.note_no_driver());
            return Ok(PolledInputs::default());
        };
        let grace = self.settings.device_plugin_grace;
        let (has_order, has_vfio) = (self.has_order(), self.settings.policy.bus_features.passthrough);
        let poll = move || {
            let gpus = node.inventory.gpus.iter();
            let groups: BTreeSet<_> = gpus.clone().filter_map(|gpu| gpu.nvlink_group.as_ref()).collect();
            let follows_holders = has_vfio || has_order && groups.len() > 1;
            let is_held = |uuid: &String| {
                follows_holders && !store.claims.holders(uuid).is_ok_and(|all| all.is_empty())
            };
            let stamp = finder.as_ref().map(|finder| finder.stamp()).unwrap_or_default();
            let found = finder.map(|finder| finder.follow(grace)).unwrap_or_default();
            PolledInputs {
                quiet: (!follows_holders && found == DevicePlugins::default()).then_some(stamp),
                device_plugins: found,
                held: gpus.map(|gpu| gpu.uuid.clone()).filter(is_held).collect(),
            }
        };
        Ok(tokio::task::spawn_blocking(poll).await?)
    }

    /// GPUs with counters are not reordered, since that would rewrite every slice.
    fn has_order(&self) -> bool {
        !self.settings.policy.on_demand && !self.settings.policy.bus_features.passthrough
    }

    fn withdrawals(
        &self,
        node: &NodeSnapshot,
        faults: &Faults,
        checked: &Checked,
        metadata: &NodeMetadata,
        polled: &PolledInputs,
    ) -> Withdrawals {
        let cause = |gpu: &nvidia::Gpu| match polled.device_plugins.conflict(gpu) {
            Some(conflict) => Some((Withheld::Unavailable, conflict.to_string())),
            None if !checked.covers(&gpu.uuid) && !is_tainted_whole(faults, &gpu.uuid) => {
                Some((Withheld::Unavailable, UNCHECKED.into()))
            }
            None if let Some(cause) = node.unregistered.get(&gpu.uuid) => {
                Some((Withheld::Unhealthy, cause.clone()))
            }
            // Withdraw the GPU from the very first slice on, so that no claim is allocated to it before the operation.
            None => {
                let due = self.operations.iter().find(|operation| operation.is_due(gpu, metadata))?;
                Some((Withheld::Maintenance, format!("it waits to be {}", due.outcome())))
            }
        };
        node.known_gpus().filter_map(|gpu| Some((gpu.uuid.clone(), cause(gpu)?))).collect()
    }

    /// Builds the pool. An unresponsive GPU stays in it only if a fault taints the whole GPU.
    fn pool<'a>(
        &self,
        node: &'a NodeSnapshot,
        bus: &Bus,
        faults: &Faults,
        withdrawals: &Withdrawals,
        metadata: &NodeMetadata,
        polled: &PolledInputs,
    ) -> Pool {
        let tainted = node.unresponsive.iter().filter(|gpu| is_tainted_whole(faults, &gpu.uuid));
        let mut gpus: Vec<_> = node.inventory.gpus.iter().chain(tainted).collect();
        sort_for_packing(&mut gpus, if self.has_order() { &polled.held } else { const { &BTreeSet::new() } });
        let layout = layout_of(&self.settings.mig_layout, metadata).unwrap_or_default();
        let usage = |gpu: &'a nvidia::Gpu| match withdrawals.get(&gpu.uuid) {
            Some(_) => (gpu, Use::Withdrawn),
            None if self.settings.policy.on_demand && layout.verdict(gpu) == Verdict::Undeclared => {
                (gpu, Use::OnDemand)
            }
            None => (gpu, Use::CurrentLayout),
        };
        let taints = |location: &DeviceLocation| faults.taints(self.settings.store.driver, location);
        let mut pool = devices::pool(
            Catalogue { bus, ..node.catalogue() },
            &Vec::from_iter(gpus.into_iter().map(usage)),
            &polled.held,
            &self.settings.mig_layout.on_demand_profiles,
            taints,
        );
        pool.retain(|device| {
            make_shareable(device, self.settings.policy.shares);
            true
        });
        pool
    }
}

fn is_tainted_whole(faults: &Faults, gpu: &str) -> bool {
    faults.iter().any(|fault| fault.location == DeviceLocation::whole(gpu))
}
