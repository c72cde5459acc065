//! Monitors GPU health: collects XID events, and probes each GPU at an interval.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::inventory::Inventory;
use crate::nvml::protocol::{GpuId, Request, XidFacts};
use crate::nvml::{Access, Nvml, PendingRequest, Session};
use crate::timeout_pause::TimeoutPause;
use crate::types::{Gpu, Mig, NvmlError, Placement, RecoveryAction};
use crate::usage::GpuUsage;

/// A hung GPU is noticed within this interval plus the query deadline.
const PROBE_INTERVAL: Duration = Duration::from_secs(3);
/// The timeout for probing all GPUs in one batch. After a timeout, each GPU is probed on its own thread.
const BATCH_LIMIT: Duration = Duration::from_millis(500);
/// How long a round waits for a slow GPU. A later round collects the answer, so that other GPUs' XIDs are not
/// delayed.
const ROUND_LIMIT: Duration = Duration::from_secs(1);
/// How often to check whether a released GPU has finished its MIG mode change.
const RELEASED_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a GPU gets no placement queries after one timed out, so that its XIDs don't delay other GPUs'.
const LOCATE_PAUSE: Duration = Duration::from_secs(60);
/// The timeout for each of a confirmation's two batches. Both fit into one probe interval.
const CONFIRMATION_LIMIT: Duration = Duration::from_secs(1);
/// The timeout for the load of all GPUs and their partitions.
const USAGE_LIMIT: Duration = Duration::from_secs(2);
/// Bounds the attempts to restart the worker. An attempt is repeated only if another MIG mode change preempts
/// it.
const MAX_RESTARTS: usize = 32;

/// What the monitor has observed. GPUs are named by UUID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HealthEvent {
    /// The driver reported an error.
    Xid {
        /// The GPU's UUID.
        gpu: String,
        /// The XID number.
        code: u64,
        /// The placement of the GPU instance that the driver attributes the error to.
        placement: Option<Placement>,
    },
    /// The result of probing a GPU. A success has the GPU's recovery action, if the driver reports those.
    Probe(String, Result<Option<RecoveryAction>, NvmlError>),
    /// XIDs may go unnoticed, for this reason.
    EventsUnavailable(String),
}

/// Monitors a set of GPUs. It keeps them open until it is dropped, and releases a GPU only while that GPU's
/// MIG mode changes.
pub struct HealthMonitor {
    session: Session,
    nvml: Nvml,
    library: PathBuf,
    /// The GPUs that the worker has open, with the worker's indexes.
    gpus: Vec<Gpu>,
    /// The GPUs that are closed for a MIG mode change.
    released: Vec<Gpu>,
    /// Each GPU's unanswered request, by index. The flag is true for a subscription and false for a probe.
    pending: BTreeMap<u32, (PendingRequest, bool)>,
    /// Outstanding XID requests. A request that a MIG mode change interrupted is kept, because its answer may
    /// hold XIDs.
    xid_requests: Vec<PendingRequest>,
    /// When each GPU's last placement query timed out, by index.
    locate_failed_at: BTreeMap<u32, Instant>,
    /// Whether the monitor has returned its final events and must be replaced.
    has_ended: bool,
    /// Events that the caller has not received yet.
    unreported: Vec<HealthEvent>,
    next_probe: Instant,
    all_have_answered: bool,
    confirmations: TimeoutPause,
    samples: TimeoutPause,
}

impl HealthMonitor {
    /// Starts monitoring GPUs that this `nvml` has discovered. Earlier XIDs are not reported.
    pub fn start(nvml: &Nvml, library: &Path, gpus: &[Gpu]) -> Result<Self, NvmlError> {
        Self::start_with(nvml, library, gpus.into(), Access::Monitoring, None)
    }

    /// Opens one GPU, probes it, and closes it again. This is for a GPU that no monitor may keep open.
    pub fn probe_once(nvml: &Nvml, library: &Path, gpu: &Gpu) -> Result<Option<RecoveryAction>, NvmlError> {
        let (mut session, index) = Session::start_on(nvml, library, gpu, Access::Yielding)?;
        session.query(Request::Probe { index })
    }

    /// Starts a new monitor before this one ends, so that no XID is lost between the two. Also returns this
    /// monitor's final events.
    pub fn hand_over(
        mut self,
        nvml: &Nvml,
        library: &Path,
        gpus: &[Gpu],
    ) -> (Vec<HealthEvent>, Result<Self, NvmlError>) {
        let next = match Self::start_with(nvml, library, gpus.into(), Access::ReplacingMonitor, None) {
            Err(NvmlError::Preempted | NvmlError::Busy(_)) => {
                self.restart_without_switching_gpus(nvml, library, gpus.into())
            }
            other => other,
        };
        (self.final_events(), next)
    }

    /// Starts a worker and subscribes to each GPU's XIDs. `limit` defaults to the query deadline.
    fn start_with(
        nvml: &Nvml,
        library: &Path,
        gpus: Vec<Gpu>,
        access: Access<'_>,
        limit: Option<Duration>,
    ) -> Result<Self, NvmlError> {
        let (session, _) = Session::start(nvml, library, access)?;
        let limit = limit.unwrap_or(session.deadlines().query);
        let mut monitor = Self {
            session,
            nvml: nvml.clone(),
            library: library.into(),
            gpus,
            released: Vec::new(),
            pending: BTreeMap::new(),
            xid_requests: Vec::new(),
            locate_failed_at: BTreeMap::new(),
            has_ended: false,
            unreported: Vec::new(),
            next_probe: Instant::now(),
            all_have_answered: false,
            confirmations: TimeoutPause::default(),
            samples: TimeoutPause::default(),
        };
        monitor.unreported = monitor.ask_each(true, limit)?;
        Ok(monitor)
    }

    /// A new monitor for the GPUs whose MIG mode is not changing. `self` keeps the GPUs awake while the new
    /// worker starts.
    fn restart_without_switching_gpus(
        &self,
        nvml: &Nvml,
        library: &Path,
        all: Vec<Gpu>,
    ) -> Result<Self, NvmlError> {
        for _ in 0..MAX_RESTARTS {
            let (released, mut gpus): (Vec<_>, Vec<_>) =
                all.iter().cloned().partition(|gpu| self.is_switching(gpu));
            let narrowed = nvml.renumbering(&mut gpus).ok_or(NvmlError::Preempted)?;
            match Self::start_with(&narrowed, library, gpus, Access::ReplacingMonitor, Some(ROUND_LIMIT)) {
                Err(NvmlError::Preempted | NvmlError::Busy(_)) => {}
                next => return next.map(|next| Self { released, ..next }),
            }
        }
        Err(NvmlError::Preempted)
    }

    fn is_switching(&self, gpu: &Gpu) -> bool {
        gpu.pci_address.is_some_and(|address| self.session.is_mode_changing(address))
    }

    fn final_events(&mut self) -> Vec<HealthEvent> {
        self.has_ended = true;
        self.session.disable_preemption();
        let xids = self.xids(Duration::ZERO).unwrap_or_default();
        [std::mem::take(&mut self.unreported), xids].concat()
    }

    /// The next events. Returns within a few seconds. After an error, start a new monitor.
    pub fn events(&mut self) -> Result<Vec<HealthEvent>, NvmlError> {
        if self.has_ended {
            return Err(NvmlError::Preempted);
        }
        let has_finished_switch = self.released.iter().any(|gpu| !self.is_switching(gpu));
        match if has_finished_switch { Err(NvmlError::Preempted) } else { self.round() } {
            Err(NvmlError::Preempted) => {
                let next = self.restart_without_switching_gpus(
                    &self.nvml,
                    &self.library,
                    [&self.gpus[..], &self.released].concat(),
                );
                let last = self.final_events();
                next.into_iter().for_each(|next| *self = next);
                Ok(last)
            }
            events => events,
        }
    }

    fn round(&mut self) -> Result<Vec<HealthEvent>, NvmlError> {
        let until_probe = self.next_probe.saturating_duration_since(Instant::now());
        match self.xids(if self.released.is_empty() { until_probe } else { RELEASED_POLL_INTERVAL }) {
            Ok(xids) => self.unreported.extend(xids),
            Err(NvmlError::Refused(cause)) => self.unreported.push(HealthEvent::EventsUnavailable(cause)),
            Err(error) => return Err(error),
        }
        // Probe after an XID too, because the GPU may have stopped responding.
        match self.probe_all() {
            Ok(probes) => self.unreported.extend(probes),
            Err(error) if self.unreported.is_empty() => return Err(error),
            // Return the collected events first. The next call reports the error.
            Err(_) => {}
        }
        self.next_probe = Instant::now() + PROBE_INTERVAL;
        Ok(std::mem::take(&mut self.unreported))
    }

    /// Whether the MIG modes and the fabric state still match this inventory of the same GPUs.
    ///
    /// No file shows either, and asking the running worker is far cheaper than a discovery, which restarts
    /// NVML.
    pub fn confirms(&mut self, inventory: &Inventory) -> bool {
        if self.confirmations.is_on() {
            return false;
        }
        let mut gpus = Vec::from_iter(&inventory.gpus);
        gpus.sort_by_key(|gpu| gpu.index);
        let own_index = |gpu: &&Gpu| Some(self.gpus.iter().find(|own| own.uuid == gpu.uuid)?.index);
        let Some(indexes) = gpus.iter().map(own_index).collect::<Option<Vec<_>>>() else { return false };
        let of_each = |request: fn(u32) -> Request| indexes.iter().copied().map(request).collect();
        let is_same = |(gpu, now): (&&Gpu, Result<Mig, _>)| {
            now.is_ok_and(|now| (now.enabled, now.pending) == (gpu.mig.enabled, gpu.mig.pending))
        };
        let mut compare = || {
            let modes =
                self.session.ask_batch(of_each(|index| Request::MigMode { index }), CONFIRMATION_LIMIT)?;
            let fabric =
                self.session.ask_batch(of_each(|index| Request::Fabric { index }), CONFIRMATION_LIMIT)?;
            Some(gpus.iter().zip(modes).all(is_same) && inventory.fabric.is_unchanged(&gpus, fabric))
        };
        self.confirmations.note(compare()).unwrap_or(false)
    }

    /// The load of each GPU that answers. Asking the running worker is far cheaper than [`GpuUsage::measure`].
    pub fn usage(&mut self) -> Vec<GpuUsage> {
        if !self.all_have_answered || self.samples.is_on() {
            return Vec::new();
        }
        let requests = self.gpus.iter().map(|gpu| Request::Usage { index: gpu.index }).collect();
        let answers = self.samples.note(self.session.ask_batch(requests, USAGE_LIMIT));
        answers.into_iter().flatten().flatten().map(GpuUsage::from_facts).collect()
    }

    fn probe_all(&mut self) -> Result<Vec<HealthEvent>, NvmlError> {
        let requests = self.gpus.iter().map(|gpu| Request::Probe { index: gpu.index }).collect();
        let batch = self.all_have_answered.then(|| self.session.ask_batch(requests, BATCH_LIMIT));
        let events: Vec<_> = match batch.flatten() {
            Some(answers) => self
                .gpus
                .iter()
                .zip(answers)
                .map(|(gpu, answer)| HealthEvent::Probe(gpu.uuid.clone(), answer))
                .collect(),
            None => self.ask_each(false, ROUND_LIMIT)?,
        };
        self.all_have_answered = self.pending.is_empty()
            && events.iter().all(|event| matches!(event, HealthEvent::Probe(_, Ok(_))));
        Ok(events)
    }

    fn xids(&mut self, wait: Duration) -> Result<Vec<HealthEvent>, NvmlError> {
        self.xid_requests.extend(self.session.send(vec![Request::Xids { wait }])?);
        let limit = wait + self.session.deadlines().query;
        self.session.wait(&Vec::from_iter(&self.xid_requests), limit)?;
        let (mut xids, mut failure) = (Vec::<XidFacts>::new(), None);
        for sent in std::mem::take(&mut self.xid_requests) {
            match self.session.take::<Vec<_>>(&sent).unwrap_or(Err(NvmlError::Hung(limit))) {
                Ok(more) => xids.extend(more),
                Err(error) => failure = Some(error),
            }
        }
        match failure.filter(|_| xids.is_empty()) {
            Some(error) => Err(error),
            None => Ok(xids.iter().filter_map(|xid| self.xid_event(xid)).collect()),
        }
    }

    /// An XID whose instance can't be found counts against the whole GPU.
    fn xid_event(&mut self, xid: &XidFacts) -> Option<HealthEvent> {
        let gpu = self.gpus.iter().find(|gpu| gpu.index == xid.index)?.uuid.clone();
        let placement = xid.instance_id.and_then(|id| self.locate(&gpu, id));
        Some(HealthEvent::Xid { gpu, code: xid.code, placement })
    }

    /// A GPU instance's current placement. Falls back to the placement that it had when the monitor started.
    pub fn locate(&mut self, uuid: &str, instance_id: u32) -> Option<Placement> {
        let gpu = self.gpus.iter().find(|gpu| gpu.uuid == uuid)?;
        let request = Request::Locate { index: gpu.index, instance_id };
        let is_paused = self.locate_failed_at.get(&gpu.index).is_some_and(|at| at.elapsed() < LOCATE_PAUSE);
        let is_answering = !is_paused && !self.pending.contains_key(&gpu.index);
        let asked = is_answering.then(|| self.session.try_ask(request, PROBE_INTERVAL));
        if let Some(None) = asked {
            self.locate_failed_at.insert(gpu.index, Instant::now());
        }
        let known = gpu.mig.instances.iter().find(|instance| instance.id == instance_id);
        asked.flatten().and_then(Result::ok).or(known.map(|instance| instance.placement))
    }

    /// Subscribes to or probes each GPU that has no pending request. A request that is unanswered but not yet
    /// overdue yields no event. A failure of the worker is returned as an error, because it says nothing
    /// about any GPU.
    fn ask_each(&mut self, subscribes: bool, limit: Duration) -> Result<Vec<HealthEvent>, NvmlError> {
        let is_free = |index: &u32| {
            !self.pending.contains_key(index) && !self.session.is_stuck_on(&GpuId::Index(*index))
        };
        let indexes = Vec::from_iter(self.gpus.iter().map(|gpu| gpu.index).filter(is_free));
        let request =
            |&index: &u32| if subscribes { Request::Subscribe { index } } else { Request::Probe { index } };
        let in_flight = self.session.send(indexes.iter().map(request).collect())?;
        self.pending.extend(indexes.into_iter().zip(in_flight.into_iter().map(|sent| (sent, subscribes))));
        self.session.wait(&Vec::from_iter(self.pending.values().map(|(sent, _)| sent)), limit)?;

        let (deadline, mut events) = (self.session.deadlines().query, Vec::new());
        for Gpu { uuid, index, .. } in &self.gpus {
            let (answer, is_subscription) = match self.pending.get(index) {
                None => (Err(NvmlError::Hung(deadline)), subscribes),
                Some((sent, is_subscription)) => match (self.session.take(sent), *is_subscription) {
                    (Some(answer), is_subscription) => {
                        self.pending.remove(index);
                        (answer, is_subscription)
                    }
                    (None, _) if !self.session.is_overdue(sent, deadline) => continue,
                    (None, _) => (Err(self.session.give_up(sent, NvmlError::Hung(deadline))), subscribes),
                },
            };
            events.extend(match is_subscription {
                true => answer.err().map(|cause| HealthEvent::EventsUnavailable(format!("{uuid}: {cause}"))),
                false => Some(HealthEvent::Probe(uuid.clone(), answer)),
            });
        }
        Ok(events)
    }
}
