//! Scans the node on a dedicated thread, so that a slow driver delays nothing else.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use model::LogOnce;
use model::devices::{Bus, gpu_name};
use model::overrides::{self, NodeOverrides};
use node::vfio::BusScanner;
use node::{NodeSnapshot, NodeState, Scan, Scanner};
use nvidia::{Fabric, Inventory};
use prepare::Context;
use process::{Fatal, supervisor};
use tokio::sync::watch;

use super::rescan_schedule::{RescanSchedule, SHORTEST_PAUSE};
use super::retention::Retention;
use super::takeover::{Hardware, Takeover};

/// A scan during which a partition was created or destroyed is repeated, but only this many times in a row, so that
/// steady churn can't block all updates.
const MAX_DISCARDED_SCANS: u32 = 2;
/// The last good scan stays in effect through this many failed scans in a row, which take about 7 s.
const MAX_FAILED_SCANS: u32 = 3;

pub struct ScanLoop {
    pub scanner: Scanner,
    pub bus_scanner: BusScanner,
    pub buses: watch::Sender<Arc<Bus>>,
    pub context: Arc<Context>,
    pub retention: Arc<Retention>,
    pub takeover: Takeover,
    pub overrides: watch::Receiver<Option<NodeOverrides>>,
    pub schedule: RescanSchedule,
    pub checks_health: bool,
}

/// The messages that have been reported already, so that they are not repeated.
#[derive(Default)]
struct Reported {
    warnings: LogOnce,
    events: LogOnce,
    unregistered: LogOnce,
    /// The warnings of the previous scan.
    last_warnings: Vec<String>,
    had_gpus: bool,
}

impl ScanLoop {
    /// The thread ends with the process.
    pub fn start(self, states: watch::Sender<NodeState>) -> std::io::Result<()> {
        let triggers = self.triggers();
        supervisor::spawn_thread("the scan loop", move || self.run(&states, &triggers)).map(drop)
    }

    /// Returns a channel that asks for a rescan whenever the overrides, the faults or the claims change.
    fn triggers(&self) -> mpsc::Receiver<()> {
        let (mut overrides, mut faults, mut claims) =
            (self.overrides.clone(), self.context.faults.clone(), self.context.store.changes.subscribe());
        let (trigger, triggers) = mpsc::sync_channel(1);
        supervisor::spawn("the scan loop's triggers", async move {
            loop {
                tokio::select! {
                    Ok(()) = overrides.changed() => {}
                    Ok(()) = faults.changed() => {}
                    Ok(()) = claims.changed() => {}
                    else => return,
                }
                let _already_triggered = trigger.try_send(());
            }
        });
        triggers
    }

    fn run(mut self, states: &watch::Sender<NodeState>, triggers: &mpsc::Receiver<()>) {
        let (mut reported, mut discarded, mut failed) = (Reported::default(), 0, 0);
        loop {
            let _consumed = triggers.try_recv();
            let overrides = self.overrides.borrow().clone();
            let Some(NodeOverrides { maintenance: None, excluded, .. }) = overrides else {
                if let Some(cause) = overrides.and_then(|overrides| overrides.maintenance) {
                    states.send_replace(NodeState::Maintenance(format!("it is in maintenance, by {cause}")));
                }
                match triggers.recv() {
                    Ok(()) => continue,
                    Err(_stopping) => return,
                }
            };
            self.scanner.exclude(&excluded);
            let (begun, changes) = (Instant::now(), self.context.store.changes.latest());
            let restores = self.context.store.restores.all();
            self.scanner.leave_closed(self.bus_scanner.passed_through().unwrap_or_default());
            let Scan { node, warnings, freshness } = self.scanner.scan();
            let bus = self.scan_bus(node.as_ref().ok(), &excluded);
            let (bus, node) = match bus {
                Ok(bus) => (Arc::new(bus), node.map_err(Fatal::from)),
                Err(cause) => (self.context.bus(), Err(cause)),
            };
            let earlier = states.borrow().clone();
            let mut node =
                node.and_then(|node| self.complete(NodeSnapshot { restores, ..node }, earlier.ready(), &bus));
            if let Some(node) = node.as_mut().ok().filter(|_| self.context.store.changes.latest() != changes)
            {
                let Some(earlier) = earlier.ready().filter(|_| discarded >= MAX_DISCARDED_SCANS) else {
                    discarded += 1;
                    continue;
                };
                assume_new_instances_are_ours(node, earlier);
            }
            discarded = 0;
            self.buses.send_if_modified(|known| std::mem::replace(known, bus.clone()) != bus);
            let state = node.and_then(|node| self.adopt(node)).map_err(|cause| cause.to_string());

            self.schedule.note_scan(begun, state.as_deref().ok(), &self.context.faults.borrow());
            failed = if state.is_ok() { 0 } else { failed + 1 };
            let is_same_driver =
                |earlier: &NodeSnapshot| earlier.driver_load == self.context.kernel.driver_load();
            match state {
                Err(cause) if failed <= MAX_FAILED_SCANS && earlier.ready().is_some_and(is_same_driver) => {
                    tracing::warn!("a scan has failed, so the last one stands for now: {cause}");
                }
                state => {
                    self.report(state.as_deref(), &bus, warnings, &mut reported);
                    states.send_replace(state.map_or_else(NodeState::Unavailable, NodeState::Ready));
                }
            }
            drop(earlier);

            std::thread::sleep(SHORTEST_PAUSE);
            while let Some(pause) = self.schedule.pause()
                && self.context.store.changes.latest() == changes
                && self.scanner.is_fresh(&freshness)
                && self.bus_scanner.is_fresh(&bus)
            {
                match triggers.recv_timeout(pause) {
                    Ok(()) => break,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        }
    }

    /// Scans the PCI bus, and adopts the Go driver's claims.
    fn scan_bus(&self, node: Option<&NodeSnapshot>, excluded: &[String]) -> Result<Bus, Fatal> {
        let gpus = node.map_or(&[][..], |node| &node.inventory.gpus);
        let mut bus = self.bus_scanner.scan(gpus, (excluded, &self.scanner.excluded_addresses()))?;
        // NVML may fail to start while VFIO has every GPU.
        if node.is_some() || self.context.kernel.has_no_gpu_for_nvml() {
            self.takeover.adopt_claims(&Hardware { node, bus: &bus, kernel: &self.context.kernel })?;
        }
        self.bus_scanner.add_holdings(&mut bus)?;
        Ok(bus)
    }

    /// Adds what a scan alone does not show: known GPUs that have stopped answering, and what claims hold.
    fn complete(
        &self,
        mut node: NodeSnapshot,
        earlier: Option<&NodeSnapshot>,
        bus: &Bus,
    ) -> Result<NodeSnapshot, Fatal> {
        let earlier = earlier.filter(|earlier| {
            earlier.driver_load == node.driver_load && earlier.nvml.reaches_same_gpus(&node.nvml)
        });
        let known = earlier.iter().flat_map(|earlier| earlier.known_gpus());
        let now = &node.inventory;
        let is_silent =
            |gpu: &&nvidia::Gpu| now.silent.contains_key(&gpu.index) && now.gpu(&gpu.uuid).is_none();
        let is_for_containers =
            |gpu: &&nvidia::Gpu| bus.gpu(&gpu.uuid).is_none_or(|own| !own.is_passed_through);
        node.unresponsive = known.filter(is_silent).filter(is_for_containers).cloned().collect();
        // Such a GPU keeps the partitions of its last scan. Those of claims that have ended since are no operator's.
        let made = earlier.iter().flat_map(|earlier| &earlier.holdings.made);
        let is_unresponsive = |uuid: &String| node.unresponsive.iter().any(|gpu| gpu.uuid == *uuid);
        node.holdings.made = made.filter(|(uuid, _)| is_unresponsive(uuid)).cloned().collect();
        Ok(node::add_holdings(&self.context.store, node)?)
    }

    fn adopt(&self, node: NodeSnapshot) -> Result<Arc<NodeSnapshot>, Fatal> {
        tracing::debug!(gpus = node.inventory.gpus.len(), volume = node.volume.name(), "scanned the node");
        self.retention.revive(node.volume.name());
        let node = Arc::new(node);
        Ok(self.context.base.sync(&node).map(|()| node)?)
    }

    fn report(
        &self,
        state: Result<&NodeSnapshot, &String>,
        bus: &Bus,
        mut warnings: Vec<String>,
        reported: &mut Reported,
    ) {
        let mut events = Vec::new();
        match state {
            Err(reason) if bus.is_only_for_vms() => {
                warnings.push(format!("only VFIO devices are published: {reason}"))
            }
            // Most nodes of a cluster have no GPU, so only log this if the node never had one.
            Err(reason) if !reported.had_gpus => warnings.push(format!("no GPU is published: {reason}")),
            Err(reason) => events.push(format!("no GPU is published: {reason}")),
            Ok(NodeSnapshot { inventory, holdings, unregistered, unresponsive, .. }) => {
                reported.had_gpus = true;
                // A partition that is destroyed during a scan causes a false warning about its files. So report a
                // warning about a partition only if two scans in a row have it.
                let last = std::mem::replace(&mut reported.last_warnings, warnings.clone());
                warnings.retain(|warning| !Inventory::costs_a_partition(warning) || last.contains(warning));
                // A GPU that stops answering gets a fault, whose Event is the one account of it.
                let has_fault = |warning: &str| {
                    self.checks_health && unresponsive.iter().any(|gpu| Inventory::leaves_out(warning, gpu))
                };
                (events, warnings) = warnings
                    .into_iter()
                    .partition(|warning| Inventory::costs_a_device(warning) && !has_fault(warning));
                events.extend(holdings.unreadable.iter().cloned());
                if matches!(inventory.fabric, Fabric::Starting | Fabric::Broken(_)) {
                    warnings.push(inventory.fabric.to_string());
                }
                let unschedulable = inventory.gpus.iter().filter_map(|gpu| {
                    Some(format!("{} is unschedulable: {}", gpu_name(gpu), unregistered.get(&gpu.uuid)?))
                });
                let unreported = reported.unregistered.new_messages(unschedulable.collect());
                unreported.for_each(|event| self.context.events.warn("FabricNotReady", event));
                let renamed =
                    |gpu| format!("{gpu} is not published while a claim holds it under its earlier name");
                warnings.extend(holdings.renamed.iter().map(renamed));
                events.extend(
                    self.scanner.unmatched_exclusions().iter().take(overrides::MAX_REPORTED_ENTRIES).map(
                        |entry| {
                            format!(
                                "{} has {entry:.80?}, which is the name, UUID or PCI address of no GPU here",
                                overrides::EXCLUDE
                            )
                        },
                    ),
                );
            }
        }
        for gpu in bus.gpus.iter().filter(|_| bus.offers_vfio) {
            let Some(cause) = &gpu.obstacle else { continue };
            events.push(format!("{} ({}) is not published: {cause}", gpu.name, gpu.pci.address));
        }
        reported.warnings.new_messages(warnings).for_each(|warning| tracing::warn!("{warning}"));
        reported
            .events
            .new_messages(events)
            .for_each(|event| self.context.events.warn("GpuNotOffered", event));
    }
}

/// For a scan that raced with a claim's change: treats every MIG instance as created by this plugin, unless the
/// previous scan already showed it as someone else's. The next undisturbed scan corrects this.
fn assume_new_instances_are_ours(node: &mut NodeSnapshot, earlier: &NodeSnapshot) {
    let instances = |node: &NodeSnapshot| -> Vec<_> {
        let of = |gpu: &nvidia::Gpu| {
            Vec::from_iter(gpu.mig.instances.iter().map(|i| (gpu.uuid.clone(), i.placement)))
        };
        node.inventory.gpus.iter().flat_map(of).collect()
    };
    let (before, now) = (instances(earlier), instances(node));
    let doubtful = now
        .into_iter()
        .filter(|location| !before.contains(location) || earlier.holdings.made.contains(location));
    node.holdings.made.extend(doubtful);
}
