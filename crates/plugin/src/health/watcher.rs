//! Watches the health of the latest scan's GPUs, on a dedicated thread.

use std::collections::BTreeSet;
use std::iter::Peekable;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use model::faults::Checked;
use model::overrides::NodeOverrides;
use node::{NodeSnapshot, NodeState};
use nvidia::{Gpu, GpuUsage, HealthEvent, HealthMonitor, NvmlError};
use prepare::Context;
use process::supervisor;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::closed_gpus::ClosedGpuProbes;
use super::fault_list::FaultList;
use super::tracker::{FaultTracker, Round};
use crate::metrics::Metrics;
use crate::repair::Resets;
use crate::rescan_schedule;
use crate::settings::HealthSettings;

/// The shortest round, so that a storm of XIDs or a worker that keeps crashing can't use up a core.
const SHORTEST_ROUND: Duration = Duration::from_millis(100);
/// With a round every 3 s, this gives a sample every 9 s.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(8);
const START_RETRY: Duration = Duration::from_secs(2);
/// A monitor that could not subscribe to XID events is replaced, with backoff, since some GPUs never support them.
const SUBSCRIBE_RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(5))
    .with_max_delay(Duration::from_secs(3600))
    .without_max_times();
/// Without persistence mode, NVML takes up to 3 s for each GPU.
const FIRST_CHECK_LIMIT: Duration = Duration::from_secs(120);

pub struct Watcher {
    pub context: Arc<Context>,
    pub fault_list: FaultList,
    pub settings: HealthSettings,
    /// When the health monitor last confirmed that the GPUs still match the latest scan.
    pub confirmed_at: watch::Sender<Instant>,
    pub checked: watch::Sender<Checked>,
    pub overrides: watch::Receiver<Option<NodeOverrides>>,
    pub metrics: Arc<Metrics>,
    pub resets: watch::Receiver<Resets>,
    /// Gets the load of the monitored GPUs, every [`SAMPLE_INTERVAL`].
    pub samples: watch::Sender<Vec<GpuUsage>>,
}

/// The watch ends soon after this is dropped.
pub struct Watching {
    _alive: watch::Sender<()>,
}

impl Watcher {
    /// Starts the watch. Returns once each GPU has been checked, so that a plugin restart does not withdraw any GPU.
    pub async fn start(self) -> std::io::Result<Watching> {
        let Self {
            context,
            fault_list,
            settings,
            confirmed_at,
            checked,
            overrides,
            metrics,
            resets,
            samples,
        } = self;
        let mut states = context.states.clone();
        let ((alive, owner), mut progress) = (watch::channel(()), checked.subscribe());
        let run = Run {
            tracker: FaultTracker::new(fault_list, settings, context.clone(), resets, metrics),
            closed: ClosedGpuProbes::default(),
            samples,
            context,
            states: states.clone(),
            confirmed_at,
            checked,
            overrides,
            subscribe_retries: SUBSCRIBE_RETRIES.build().peekable(),
            owner,
        };
        let runtime = Handle::current();
        supervisor::spawn_thread("the health monitor", move || run.run(&runtime))?;
        let first_check = async {
            loop {
                let is_done = match &*states.borrow_and_update() {
                    NodeState::Unknown => false,
                    NodeState::Ready(node) => {
                        let checked = progress.borrow_and_update();
                        *checked != Checked::Elsewhere
                            && node.inventory.gpus.iter().all(|gpu| checked.covers(&gpu.uuid))
                    }
                    NodeState::Unavailable(_) | NodeState::Maintenance(_) => true,
                };
                tokio::select! {
                    biased;
                    () = std::future::ready(()), if is_done => return,
                    Ok(()) = states.changed() => {}
                    Ok(()) = progress.changed() => {}
                    else => return,
                }
            }
        };
        let _ = tokio::time::timeout(FIRST_CHECK_LIMIT, first_check).await;
        Ok(Watching { _alive: alive })
    }
}

struct Run {
    tracker: FaultTracker,
    closed: ClosedGpuProbes,
    samples: watch::Sender<Vec<GpuUsage>>,
    context: Arc<Context>,
    states: watch::Receiver<NodeState>,
    confirmed_at: watch::Sender<Instant>,
    checked: watch::Sender<Checked>,
    overrides: watch::Receiver<Option<NodeOverrides>>,
    subscribe_retries: Peekable<ExponentialBackoff>,
    owner: watch::Receiver<()>,
}

impl Run {
    fn run(mut self, runtime: &Handle) {
        let mut outdated = None;
        while self.is_owner() {
            let state = self.states.borrow_and_update().clone();
            let NodeState::Ready(node) = state else {
                outdated = None;
                if !matches!(state, NodeState::Unknown) {
                    self.tracker.note_gap();
                    self.checked.send_replace(Checked::default());
                }
                if runtime.block_on(self.states.changed()).is_err() {
                    return;
                }
                continue;
            };
            let closed = self.closed_gpus(&node);
            let monitor = self.start_watch(&node, &closed, outdated.take());
            outdated = monitor
                .and_then(|monitor| self.watch(monitor, &node, &closed))
                .map(|monitor| (monitor, node));
        }
    }

    /// The GPUs that the monitor must not keep open.
    fn closed_gpus(&self, node: &NodeSnapshot) -> BTreeSet<String> {
        &self.tracker.closed_gpus() | &self.passed_through(node)
    }

    /// The GPUs of this scan that a claim has since begun to take for VFIO.
    fn passed_through(&self, node: &NodeSnapshot) -> BTreeSet<String> {
        let bindings = self.context.store.vfio_bindings.all(|| node.boot_id.clone()).unwrap_or_default();
        let is_taken =
            |gpu: &&Gpu| gpu.pci_address.and_then(|at| bindings.get(&at)).is_some_and(|own| !own.is_undone);
        node.known_gpus().filter(is_taken).map(|gpu| gpu.uuid.clone()).collect()
    }

    fn is_owner(&self) -> bool {
        self.owner.has_changed().is_ok()
    }

    fn start_watch(
        &mut self,
        node: &NodeSnapshot,
        closed: &BTreeSet<String>,
        outdated: Option<(HealthMonitor, Arc<NodeSnapshot>)>,
    ) -> Option<HealthMonitor> {
        let mut open =
            Vec::from_iter(node.inventory.gpus.iter().filter(|gpu| !closed.contains(&gpu.uuid)).cloned());
        // A worker that is not restricted opens every GPU, also one that no longer answers.
        let is_any_closed = node.known_gpus().any(|gpu| closed.contains(&gpu.uuid));
        let restricted = is_any_closed.then(|| node.nvml.renumbering(&mut open)).flatten();
        let (nvml, library, gpus) = (restricted.as_ref().unwrap_or(&node.nvml), node.library(), &open);
        let monitor = match outdated {
            Some((earlier, watched)) => {
                let (last_events, mut monitor) = earlier.hand_over(nvml, &library, gpus);
                self.round(last_events, &watched, monitor.as_mut().ok());
                monitor
            }
            None => HealthMonitor::start(nvml, &library, gpus),
        };
        let events = match monitor {
            Ok(monitor) => return Some(monitor),
            Err(NvmlError::Preempted | NvmlError::Busy(_)) => return None,
            // Failing to start a worker process or to take its lock says nothing about the health of any GPU.
            Err(error @ NvmlError::Worker(_)) => vec![HealthEvent::EventsUnavailable(error.to_string())],
            Err(error) => {
                gpus.iter().map(|gpu| HealthEvent::Probe(gpu.uuid.clone(), Err(error.clone()))).collect()
            }
        };
        self.round(events, node, None);
        std::thread::sleep(START_RETRY);
        None
    }

    /// Runs one monitor until it fails or has to be replaced. Returns the monitor if it still works, for the hand-over.
    fn watch(
        &mut self,
        mut monitor: HealthMonitor,
        node: &NodeSnapshot,
        closed: &BTreeSet<String>,
    ) -> Option<HealthMonitor> {
        tracing::debug!(gpus = node.inventory.gpus.len(), "watching the GPUs");
        let (begun, mut compared_at, mut is_unsubscribed) = (Instant::now(), Instant::now(), false);
        let (mut excluded, mut sampled_at) = (self.overrides().excluded, None::<Instant>);
        loop {
            let asked_at = Instant::now();
            let mut events = match monitor.events() {
                Ok(events) => events,
                Err(NvmlError::Preempted) => return None,
                Err(error) => {
                    self.tracker
                        .warn_rarely("GpuUnwatched", format!("the watch on the GPUs starts again: {error}"));
                    std::thread::sleep(SHORTEST_ROUND);
                    return None;
                }
            };
            let has_failure = events.iter().any(|event| matches!(event, HealthEvent::Probe(_, Err(_))));
            is_unsubscribed |= events.iter().any(|event| matches!(event, HealthEvent::EventsUnavailable(_)));
            let latest =
                self.states.borrow().shared().filter(|latest| latest.driver_load == node.driver_load);
            let faulty = closed - &self.passed_through(node);
            events.extend(latest.into_iter().flat_map(|latest| self.closed.probe(&faulty, &latest)));
            self.round(events, node, Some(&mut monitor));
            if self.closed_gpus(node) != *closed && self.states.borrow().ready().is_some() {
                return Some(monitor);
            }
            if sampled_at.is_none_or(|at| at.elapsed() >= SAMPLE_INTERVAL) {
                sampled_at = Some(Instant::now());
                self.samples.send_replace(monitor.usage());
            }
            std::thread::sleep(SHORTEST_ROUND.saturating_sub(asked_at.elapsed()));

            let state = self.states.borrow().clone();
            // Keep this monitor while scans fail, since its worker may still receive XIDs.
            if matches!(state, NodeState::Unavailable(_))
                && self.is_owner()
                && self.context.kernel.driver_load() == node.driver_load
                && self.overrides().excluded == excluded
            {
                continue;
            }
            let latest = state.ready().filter(|_| self.is_owner())?;
            excluded = self.overrides().excluded;
            // An NVML handle that has failed may never work again, so start a new worker after the next scan.
            if !can_share_monitor(latest, node) || has_failure && latest.scanned_at > node.scanned_at {
                return Some(monitor);
            }
            if !has_failure
                && compared_at.elapsed() >= rescan_schedule::confirmation_interval(&latest.inventory)
            {
                compared_at = Instant::now();
                if monitor.confirms(&latest.inventory) {
                    self.confirmed_at.send_replace(compared_at);
                }
            }
            if self.subscribe_retries.peek().is_some_and(|pause| begun.elapsed() >= *pause) {
                if is_unsubscribed {
                    self.subscribe_retries.next();
                    return Some(monitor);
                }
                self.subscribe_retries = SUBSCRIBE_RETRIES.build().peekable();
            }
        }
    }

    fn overrides(&self) -> NodeOverrides {
        self.overrides.borrow().clone().unwrap_or_default()
    }

    fn round(
        &mut self,
        mut events: Vec<HealthEvent>,
        watched: &NodeSnapshot,
        monitor: Option<&mut HealthMonitor>,
    ) {
        let state = self.states.borrow().clone();
        let latest = state.ready().filter(|latest| latest.driver_load == watched.driver_load);
        if events.iter().any(|event| matches!(event, HealthEvent::Probe(_, Err(_)))) {
            // A GPU that has left for VFIO is not lost.
            let taken = self.passed_through(watched);
            events.retain(|event| !matches!(event, HealthEvent::Probe(gpu, Err(_)) if taken.contains(gpu)));
        }
        let probed = |event: &HealthEvent| {
            if let HealthEvent::Probe(gpu, _) = event { Some(gpu.clone()) } else { None }
        };
        let mut checked: BTreeSet<_> = events.iter().filter_map(probed).collect();
        let (round, owner) = (Round { watched, latest, overrides: self.overrides() }, &self.owner);
        self.tracker.update(events, &round, monitor, || owner.has_changed().is_ok());

        // A GPU counts as checked only now that its faults are known. An excluded GPU is checked again when it returns.
        let is_here = |uuid: &String| watched.known_gpus().any(|gpu| gpu.uuid == *uuid);
        match &*self.checked.borrow() {
            Checked::Gpus(earlier) => checked.extend(earlier.iter().filter(|uuid| is_here(uuid)).cloned()),
            // The previous owner was checking these GPUs until a moment ago.
            Checked::Elsewhere => checked.extend(watched.inventory.gpus.iter().map(|gpu| gpu.uuid.clone())),
        }
        self.checked.send_if_modified(|known| std::mem::replace(known, Checked::Gpus(checked)) != *known);
    }
}

fn can_share_monitor(a: &NodeSnapshot, b: &NodeSnapshot) -> bool {
    let gpus = |node: &NodeSnapshot| {
        node.inventory.gpus.iter().map(|gpu| (gpu.index, gpu.minor, gpu.uuid.clone())).collect::<Vec<_>>()
    };
    (&a.driver_load, a.volume.name(), gpus(a)) == (&b.driver_load, b.volume.name(), gpus(b))
        && a.nvml.reaches_same_gpus(&b.nvml)
}
