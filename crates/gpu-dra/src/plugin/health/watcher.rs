//! Turns what the GPUs show into faults, and lifts those that are over. It has a thread of its own.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kubelet_plugin::Events;
use nvidia::{Gpu, NvmlError, Remap, Sentinel, Sign};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::Register;
use crate::devices::{Site, gpu_name};
use crate::faults::{Cause, Fault, Faults, REMAP_FAILED};
use crate::node::{Node, NodeState};
use crate::plugin::{Metrics, pace};
use crate::wishes::{REPAIRED, Wishes};

/// The least that a round takes, so that a storm of XIDs or a worker that keeps crashing can't take a core.
const BREATH: Duration = Duration::from_millis(100);
const START_RETRY: Duration = Duration::from_secs(2);
/// A watch that may miss XIDs is replaced, less and less often: some cards never report any.
const DEAF_RETRIES: RangeInclusive<Duration> = Duration::from_secs(5)..=Duration::from_secs(3600);
/// Without persistence mode, NVML takes up to 3 s for each GPU.
const FIRST_START_LIMIT: Duration = Duration::from_secs(120);
/// A workload that keeps crashing must not flood the API server.
const EVENT_INTERVAL: Duration = Duration::from_secs(300);

pub struct Watcher {
    pub register: Register,
    /// The XIDs that take devices off offer.
    pub xids: BTreeSet<u64>,
    pub node_name: String,
    pub states: watch::Receiver<NodeState>,
    /// When the GPUs were last found to be as the monitor saw them.
    pub confirmed_at: watch::Sender<Instant>,
    pub wishes: watch::Receiver<Option<Wishes>>,
    pub events: Events,
    pub metrics: Arc<Metrics>,
}

/// The watch ends soon after this is dropped.
pub struct Watching {
    _alive: watch::Sender<()>,
}

impl Watcher {
    /// Returns once XIDs are being collected, so that no device is offered before that.
    pub async fn start(mut self) -> std::io::Result<Watching> {
        if let Err(cause) = self.register.load() {
            let message = format!(
                "{} is unreadable, so earlier faults are forgotten: {cause}",
                self.register.path.display()
            );
            self.events.warn("FaultsDamaged", &message);
            self.register.is_saved = false;
        }
        let ((alive, owner), (started, has_started)) = (watch::channel(()), oneshot::channel());
        let (mut states, faults) = (self.states.clone(), self.register.faults.borrow().clone());
        let run = Run {
            setup: self,
            faults,
            raised_at: HashMap::new(),
            said_at: HashMap::new(),
            deaf_retry: *DEAF_RETRIES.start(),
            owner,
            started: Some(started),
        };
        let runtime = Handle::current();
        std::thread::Builder::new().name("health".into()).spawn(move || run.run(&runtime))?;
        if states
            .wait_for(|state| !matches!(state, NodeState::Unknown))
            .await
            .is_ok_and(|state| state.ready().is_some())
        {
            let _ = tokio::time::timeout(FIRST_START_LIMIT, has_started).await;
        }
        Ok(Watching { _alive: alive })
    }
}

struct Run {
    setup: Watcher,
    faults: Faults,
    /// By GPU. Only a later look can show that a fault is over.
    raised_at: HashMap<String, Instant>,
    said_at: HashMap<String, Instant>,
    deaf_retry: Duration,
    owner: watch::Receiver<()>,
    started: Option<oneshot::Sender<()>>,
}

impl Run {
    fn run(mut self, runtime: &Handle) {
        let mut outdated = None;
        while self.is_owner() {
            let state = self.setup.states.borrow_and_update().clone();
            let NodeState::Ready(node) = state else {
                outdated = None;
                if runtime.block_on(self.setup.states.changed()).is_err() {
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
                let (last_signs, sentinel) = earlier.hand_over(&node.nvml, &library, gpus);
                self.round(last_signs, &watched);
                sentinel
            }
            None => Sentinel::start(&node.nvml, &library, gpus),
        };
        self.started = None;
        let signs = match sentinel {
            Ok(sentinel) => return Some(sentinel),
            Err(NvmlError::MadeWay | NvmlError::Busy(_)) => return None,
            // No room for a process or a lock says nothing about any GPU.
            Err(error @ NvmlError::Worker(_)) => vec![Sign::Deaf(error.to_string())],
            Err(error) => gpus.iter().map(|gpu| Sign::Pulse(gpu.uuid.clone(), Err(error.clone()))).collect(),
        };
        self.round(signs, node);
        std::thread::sleep(START_RETRY);
        None
    }

    /// One watch, for as long as it is the right one for the node. It is returned if it still works.
    fn watch(&mut self, mut sentinel: Sentinel, node: &Node) -> Option<Sentinel> {
        tracing::debug!(gpus = node.inventory.gpus.len(), "watching the GPUs");
        let (begun, mut compared_at, mut is_deaf) = (Instant::now(), Instant::now(), false);
        loop {
            let asked_at = Instant::now();
            let signs = match sentinel.signs() {
                Ok(signs) => signs,
                Err(NvmlError::MadeWay) => return None,
                Err(error) => {
                    self.warn_rarely("GpuUnwatched", format!("the watch on the GPUs starts again: {error}"));
                    std::thread::sleep(BREATH);
                    return None;
                }
            };
            let has_failure = signs.iter().any(|sign| matches!(sign, Sign::Pulse(_, Err(_))));
            is_deaf |= signs.iter().any(|sign| matches!(sign, Sign::Deaf(_)));
            self.round(signs, node);
            let state = self.setup.states.borrow().clone();
            let latest = state.ready().filter(|_| self.is_owner())?;
            // A handle that has failed may never work again, so a new look is worth a new worker.
            if !is_watched_alike(latest, node) || has_failure && latest.seen_at > node.seen_at {
                return Some(sentinel);
            }
            if !has_failure && compared_at.elapsed() >= pace::confirmation_interval(&latest.inventory) {
                compared_at = Instant::now();
                if sentinel.confirms(&latest.inventory) {
                    self.setup.confirmed_at.send_replace(compared_at);
                }
            }
            if begun.elapsed() >= self.deaf_retry {
                if is_deaf {
                    self.deaf_retry = (self.deaf_retry * 2).min(*DEAF_RETRIES.end());
                    return Some(sentinel);
                }
                self.deaf_retry = *DEAF_RETRIES.start();
            }
            std::thread::sleep(BREATH.saturating_sub(asked_at.elapsed()));
        }
    }

    fn round(&mut self, signs: Vec<Sign>, watched: &Node) {
        let state = self.setup.states.borrow().clone();
        // Without a driver every GPU fails, and none is sick.
        let is_same_driver = |latest: &&Node| latest.driver_load == watched.driver_load;
        let latest = state.ready().filter(is_same_driver);
        let wishes = self.setup.wishes.borrow().clone().unwrap_or_default();
        let (mut answering, mut news) = (BTreeSet::new(), Vec::new());
        for sign in signs {
            match sign {
                Sign::Pulse(gpu, Ok(())) => drop(answering.insert(gpu)),
                Sign::Pulse(gpu, Err(error)) => {
                    let gpu = watched.inventory.gpu(&gpu).filter(|_| latest.is_some());
                    news.extend(gpu.and_then(|gpu| self.raise(gpu, None, cause_of(&error))));
                }
                Sign::Xid { gpu, code, placement } => {
                    let Some(gpu) = watched.inventory.gpu(&gpu) else { continue };
                    let (name, driver_load) = (gpu_name(gpu), watched.driver_load.clone());
                    self.setup.metrics.count_xid(&name, &gpu.uuid, code);
                    if self.setup.xids.contains(&code) {
                        let earlier_repairs = wishes.repairs_of(&name, &gpu.uuid);
                        news.extend(self.raise(
                            gpu,
                            placement,
                            Cause::Xid { code, driver_load, earlier_repairs },
                        ));
                    } else {
                        self.warn_rarely("GpuXid", format!("{name} reported XID {code}, and stays on offer"));
                    }
                }
                Sign::Deaf(cause) => {
                    self.warn_rarely("GpuUnwatched", format!("XIDs may go unnoticed: {cause}"))
                }
            }
        }
        if let Some(latest) = latest {
            for gpu in &latest.unresponsive {
                let cause = latest.inventory.silent.get(&gpu.index).map(cause_of);
                news.extend(cause.and_then(|cause| self.raise(gpu, None, cause)));
            }
            self.lift(latest, &answering, &wishes);
        }
        if self.is_owner() {
            self.setup.register.store(&self.faults);
        }
        for fault in news.iter().filter(|fault| self.faults.iter().any(|kept| kept.cause == fault.cause)) {
            self.setup.events.warn("GpuUnhealthy", &self.describe(fault));
        }
    }

    /// Returns the fault if it is news.
    fn raise(&mut self, gpu: &Gpu, placement: Option<nvidia::Placement>, cause: Cause) -> Option<Fault> {
        let since = Time(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default());
        let fault =
            Fault { site: Site { gpu: gpu.uuid.clone(), placement }, name: gpu_name(gpu), since, cause };
        self.faults.raise(fault.clone()).then_some(())?;
        self.raised_at.insert(gpu.uuid.clone(), Instant::now());
        Some(fault)
    }

    fn lift(&mut self, node: &Node, answering: &BTreeSet<String>, wishes: &Wishes) {
        let mut obstacles = Vec::new();
        let is_over = |fault: &mut Fault| {
            let Some(gpu) = node.inventory.gpu(&fault.site.gpu) else { return false };
            let name = gpu_name(gpu);
            // A sick GPU answers too, so an XID needs more than that.
            if let Cause::Xid { code, driver_load, earlier_repairs } = &mut fault.cause {
                let repairs = wishes.repairs_of(&name, &gpu.uuid);
                earlier_repairs.retain(|entry| repairs.contains(entry));
                if !self.setup.xids.contains(code) {
                    return true;
                }
                if *driver_load == node.driver_load
                    && repairs.iter().all(|entry| earlier_repairs.contains(entry))
                {
                    return false;
                }
            }
            if !answering.contains(&gpu.uuid)
                || self.raised_at.get(&gpu.uuid).is_some_and(|at| node.seen_at <= *at)
            {
                return false;
            }
            let obstacle = match gpu.remap {
                Some(Remap::Untold) if fault.cause.xid() == Some(REMAP_FAILED) => {
                    "its row remaps can't be checked while it has partitions; remove them"
                }
                Some(Remap::Settled | Remap::Untold) => return true,
                Some(Remap::Pending) => "a row remap is pending; reset the GPU, or reboot",
                Some(Remap::Failed) => "a row remap has failed; replace the GPU",
                None => "it does not tell the state of its row remaps",
            };
            obstacles.push(format!("{name} answers, but stays off offer: {obstacle}"));
            false
        };
        for Fault { name, cause, .. } in self.faults.lift(is_over) {
            self.setup.events.note("GpuRecovered", &format!("{name} has recovered from this: {cause}"));
        }
        obstacles.into_iter().for_each(|obstacle| self.warn_rarely("GpuUnhealthy", obstacle));
    }

    fn describe(&self, Fault { site, name, since, cause }: &Fault) -> String {
        let part =
            site.placement.map(|at| format!("the partition at slice {} of ", at.start)).unwrap_or_default();
        let remedy = match cause {
            Cause::Xid { .. } => format!(
                "It returns after a reboot or a driver reload, or with: kubectl annotate --overwrite node {} {REPAIRED}={name}@{}",
                self.setup.node_name,
                since.0.as_second()
            ),
            _ => "It returns when it answers again".into(),
        };
        format!("{part}{name} is off offer: {cause}. {remedy}")
    }

    fn warn_rarely(&mut self, reason: &str, message: String) {
        self.said_at.retain(|_, at| at.elapsed() < EVENT_INTERVAL);
        if !self.said_at.contains_key(&message) {
            self.setup.events.warn(reason, &message);
            self.said_at.insert(message, Instant::now());
        }
    }
}

fn cause_of(error: &NvmlError) -> Cause {
    match error {
        NvmlError::Hung(_) | NvmlError::Stuck => Cause::Hung,
        other => Cause::Lost(other.to_string()),
    }
}

fn is_watched_alike(a: &Node, b: &Node) -> bool {
    let gpus = |node: &Node| {
        node.inventory.gpus.iter().map(|gpu| (gpu.index, gpu.minor, gpu.uuid.clone())).collect::<Vec<_>>()
    };
    (&a.driver_load, a.volume.name(), gpus(a)) == (&b.driver_load, b.volume.name(), gpus(b))
        && a.nvml.reaches_same_gpus(&b.nvml)
}
