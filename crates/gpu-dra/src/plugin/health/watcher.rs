//! Keeps a watch on the GPUs of the latest scan, on a thread of its own.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kubelet_plugin::Events;
use nvidia::{Kernel, NvmlError, Sentinel, Sign};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::Register;
use super::judge::{Judge, Round};
use crate::cli::HealthOptions;
use crate::faults::Checked;
use crate::node::{Node, NodeState};
use crate::plugin::{Metrics, pace};
use crate::runtime::Vital;
use crate::wishes::Wishes;

/// The least that a round takes, so that a storm of XIDs or a worker that keeps crashing can't take a core.
const BREATH: Duration = Duration::from_millis(100);
const START_RETRY: Duration = Duration::from_secs(2);
/// A watch that may miss XIDs is replaced, less and less often: some cards never report any.
const DEAF_RETRIES: RangeInclusive<Duration> = Duration::from_secs(5)..=Duration::from_secs(3600);
/// Without persistence mode, NVML takes up to 3 s for each GPU.
const FIRST_CHECK_LIMIT: Duration = Duration::from_secs(120);

pub struct Watcher {
    pub register: Register,
    pub options: HealthOptions,
    pub node_name: String,
    pub kernel: Kernel,
    pub states: watch::Receiver<NodeState>,
    /// When the GPUs were last found to be as the monitor saw them.
    pub confirmed_at: watch::Sender<Instant>,
    pub checked: watch::Sender<Checked>,
    pub wishes: watch::Receiver<Option<Wishes>>,
    pub events: Events,
    pub metrics: Arc<Metrics>,
}

/// The watch ends soon after this is dropped.
pub struct Watching {
    _alive: watch::Sender<()>,
}

impl Watcher {
    /// Returns once each GPU has been checked, so that a restart withdraws none meanwhile.
    pub async fn start(self) -> std::io::Result<Watching> {
        let Self {
            register,
            options,
            node_name,
            kernel,
            mut states,
            confirmed_at,
            checked,
            wishes,
            events,
            metrics,
        } = self;
        let ((alive, owner), mut progress) = (watch::channel(()), checked.subscribe());
        let run = Run {
            judge: Judge::new(register, &options, node_name, events, metrics),
            kernel,
            states: states.clone(),
            confirmed_at,
            checked,
            wishes,
            deaf_retry: *DEAF_RETRIES.start(),
            owner,
        };
        let runtime = Handle::current();
        std::thread::Builder::new().name("health".into()).spawn(move || run.run(&runtime))?;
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
    judge: Judge,
    kernel: Kernel,
    states: watch::Receiver<NodeState>,
    confirmed_at: watch::Sender<Instant>,
    checked: watch::Sender<Checked>,
    wishes: watch::Receiver<Option<Wishes>>,
    deaf_retry: Duration,
    owner: watch::Receiver<()>,
}

impl Run {
    fn run(mut self, runtime: &Handle) {
        let (_vital, mut outdated) = (Vital("the health watch"), None);
        while self.is_owner() {
            let state = self.states.borrow_and_update().clone();
            let NodeState::Ready(node) = state else {
                outdated = None;
                if !matches!(state, NodeState::Unknown) {
                    self.judge.note_gap();
                    self.checked.send_replace(Checked::default());
                }
                if runtime.block_on(self.states.changed()).is_err() {
                    return;
                }
                continue;
            };
            let sentinel = self.start_watch(&node, outdated.take());
            outdated =
                sentinel.and_then(|sentinel| self.watch(sentinel, &node)).map(|sentinel| (sentinel, node));
        }
    }

    fn is_owner(&self) -> bool {
        self.owner.has_changed().is_ok()
    }

    fn start_watch(&mut self, node: &Node, outdated: Option<(Sentinel, Arc<Node>)>) -> Option<Sentinel> {
        let (library, gpus) = (node.library(), &node.inventory.gpus);
        let sentinel = match outdated {
            Some((earlier, watched)) => {
                let (last_signs, mut sentinel) = earlier.hand_over(&node.nvml, &library, gpus);
                self.round(last_signs, &watched, sentinel.as_mut().ok());
                sentinel
            }
            None => Sentinel::start(&node.nvml, &library, gpus),
        };
        let signs = match sentinel {
            Ok(sentinel) => return Some(sentinel),
            Err(NvmlError::MadeWay | NvmlError::Busy(_)) => return None,
            // No room for a process or a lock says nothing about any GPU.
            Err(error @ NvmlError::Worker(_)) => vec![Sign::Deaf(error.to_string())],
            Err(error) => gpus.iter().map(|gpu| Sign::Pulse(gpu.uuid.clone(), Err(error.clone()))).collect(),
        };
        self.round(signs, node, None);
        std::thread::sleep(START_RETRY);
        None
    }

    /// One watch, for as long as it is the right one for the node. It is returned if it still works.
    fn watch(&mut self, mut sentinel: Sentinel, node: &Node) -> Option<Sentinel> {
        tracing::debug!(gpus = node.inventory.gpus.len(), "watching the GPUs");
        let (begun, mut compared_at, mut is_deaf) = (Instant::now(), Instant::now(), false);
        let mut excluded = self.wishes().excluded;
        loop {
            let asked_at = Instant::now();
            let signs = match sentinel.signs() {
                Ok(signs) => signs,
                Err(NvmlError::MadeWay) => return None,
                Err(error) => {
                    self.judge
                        .warn_rarely("GpuUnwatched", format!("the watch on the GPUs starts again: {error}"));
                    std::thread::sleep(BREATH);
                    return None;
                }
            };
            let has_failure = signs.iter().any(|sign| matches!(sign, Sign::Pulse(_, Err(_))));
            is_deaf |= signs.iter().any(|sign| matches!(sign, Sign::Deaf(_)));
            self.round(signs, node, Some(&mut sentinel));
            std::thread::sleep(BREATH.saturating_sub(asked_at.elapsed()));

            let state = self.states.borrow().clone();
            // Scans may fail while this worker still hears XIDs.
            if matches!(state, NodeState::Unavailable(_))
                && self.is_owner()
                && self.kernel.driver_load() == node.driver_load
                && self.wishes().excluded == excluded
            {
                continue;
            }
            let latest = state.ready().filter(|_| self.is_owner())?;
            excluded = self.wishes().excluded;
            // A handle that has failed may never work again, so a new scan is worth a new worker.
            if !is_watched_alike(latest, node) || has_failure && latest.seen_at > node.seen_at {
                return Some(sentinel);
            }
            if !has_failure && compared_at.elapsed() >= pace::confirmation_interval(&latest.inventory) {
                compared_at = Instant::now();
                if sentinel.confirms(&latest.inventory) {
                    self.confirmed_at.send_replace(compared_at);
                }
            }
            if begun.elapsed() >= self.deaf_retry {
                if is_deaf {
                    self.deaf_retry = (self.deaf_retry * 2).min(*DEAF_RETRIES.end());
                    return Some(sentinel);
                }
                self.deaf_retry = *DEAF_RETRIES.start();
            }
        }
    }

    fn wishes(&self) -> Wishes {
        self.wishes.borrow().clone().unwrap_or_default()
    }

    fn round(&mut self, signs: Vec<Sign>, watched: &Node, sentinel: Option<&mut Sentinel>) {
        let state = self.states.borrow().clone();
        let latest = state.ready().filter(|latest| latest.driver_load == watched.driver_load);
        let probed = |sign: &Sign| if let Sign::Pulse(gpu, _) = sign { Some(gpu.clone()) } else { None };
        let mut checked: BTreeSet<_> = signs.iter().filter_map(probed).collect();
        let (round, owner) = (Round { watched, latest, wishes: self.wishes() }, &self.owner);
        self.judge.judge(signs, &round, sentinel, || owner.has_changed().is_ok());

        // Only now that their faults are known. An excluded GPU is checked again when it is back.
        let is_here = |uuid: &String| {
            watched.inventory.gpus.iter().chain(&watched.unresponsive).any(|gpu| gpu.uuid == *uuid)
        };
        match &*self.checked.borrow() {
            Checked::Gpus(earlier) => checked.extend(earlier.iter().filter(|uuid| is_here(uuid)).cloned()),
            // The other pod has checked them until a moment ago.
            Checked::Elsewhere => checked.extend(watched.inventory.gpus.iter().map(|gpu| gpu.uuid.clone())),
        }
        self.checked.send_if_modified(|known| std::mem::replace(known, Checked::Gpus(checked)) != *known);
    }
}

fn is_watched_alike(a: &Node, b: &Node) -> bool {
    let gpus = |node: &Node| {
        node.inventory.gpus.iter().map(|gpu| (gpu.index, gpu.minor, gpu.uuid.clone())).collect::<Vec<_>>()
    };
    (&a.driver_load, a.volume.name(), gpus(a)) == (&b.driver_load, b.volume.name(), gpus(b))
        && a.nvml.reaches_same_gpus(&b.nvml)
}
