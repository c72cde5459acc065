//! Raises faults from NVML events, probes and the kernel log, and clears them when the GPU has recovered.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use model::devices::{DeviceLocation, gpu_name};
use model::faults::{Cause, Fault, Faults, RECOVERY_ACTION_CHANGED, REMAP_FAILED};
use model::overrides::NodeOverrides;
use model::repair::RepairSettings;
use node::NodeSnapshot;
use nvidia::{Gpu, HealthEvent, HealthMonitor, NvmlError, Placement, RecoveryAction, Remap};
use prepare::Context;
use tokio::sync::watch;

use super::announce::announce;
use super::fault_list::FaultList;
use super::recovery::{Answers, Recovery, is_listed, may_be_fatal};
use super::xid_log::{LoggedXid, XidLog};
use crate::metrics::Metrics;
use crate::repair::Resets;
use crate::settings::HealthSettings;

/// The least time between equal Events, so that a workload that keeps crashing can't flood the API server.
const EVENT_INTERVAL: Duration = Duration::from_secs(300);
/// How long a fault's Event waits for the next probe.
const ANNOUNCEMENT_LIMIT: Duration = Duration::from_secs(5);
/// How long after an XID's line in the kernel log NVML may still deliver the same XID as an event.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(10);

pub struct FaultTracker {
    fault_list: FaultList,
    log: XidLog,
    /// The XIDs that make devices unschedulable.
    xids: BTreeSet<u64>,
    follows_recovery_action: bool,
    repair: RepairSettings,
    context: Arc<Context>,
    recovery: Recovery,
    metrics: Arc<Metrics>,
    faults: Faults,
    /// The faults that have no Event yet, each with when it was raised, and whether that was in this round.
    unreported: Vec<(Fault, Instant, bool)>,
    /// Each GPU's last XID that is fatal only if a recovery action follows, and when that came.
    suspects: HashMap<String, (u64, Instant)>,
    /// The XIDs recently read from the kernel log. NVML may deliver the same ones as events.
    logged: Vec<(DeviceLocation, u64, Instant)>,
    warned_at: HashMap<String, Instant>,
}

/// The inputs of one round of health checks.
pub struct Round<'a> {
    /// The scan that the watch began with.
    pub watched: &'a NodeSnapshot,
    /// The latest scan, if the driver has not been reloaded since `watched`. If this is `None`, every probe fails, and
    /// no GPU is blamed for that.
    pub latest: Option<&'a NodeSnapshot>,
    pub overrides: NodeOverrides,
}

impl FaultTracker {
    pub fn new(
        mut fault_list: FaultList,
        settings: HealthSettings,
        context: Arc<Context>,
        resets: watch::Receiver<Resets>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let events = &context.events;
        let loaded = fault_list.load().inspect_err(|cause| {
            let remedy = "so the faults are taken anew from the kernel log and the GPUs";
            events.warn("FaultsDamaged", &format!("faults.json is unreadable, {remedy}: {cause}"));
        });
        fault_list.is_saved = loaded.is_ok();
        if settings.xids.is_empty() {
            events.warn(
                "GpuUnwatched",
                "no XID makes a GPU unhealthy, since health.xids (--unhealthy-xids) is none",
            );
        }
        let faults = fault_list.faults().borrow().clone();
        Self {
            recovery: Recovery::new(&settings, resets),
            log: XidLog::new(settings.kmsg_path, &context.store, loaded.is_ok()),
            xids: settings.xids,
            follows_recovery_action: settings.follows_recovery_action,
            faults,
            fault_list,
            repair: settings.repair,
            context,
            metrics,
            unreported: Vec::new(),
            suspects: HashMap::new(),
            logged: Vec::new(),
            warned_at: HashMap::new(),
        }
    }

    /// Notes that no GPU is being watched, so any GPU may be reset without the plugin noticing.
    pub fn note_gap(&mut self) {
        self.log.note_gap();
    }

    /// Raises and clears the faults for one round. They are stored only if `is_owner` still returns true afterwards.
    pub fn update(
        &mut self,
        events: Vec<HealthEvent>,
        round: &Round<'_>,
        monitor: Option<&mut HealthMonitor>,
        is_owner: impl FnOnce() -> bool,
    ) {
        let answer = |event: &HealthEvent| match event {
            HealthEvent::Probe(gpu, Ok(action)) => Some((gpu.clone(), *action)),
            _ => None,
        };
        let answers: Answers = events.iter().filter_map(answer).collect();
        self.logged.retain(|(.., at)| at.elapsed() < DUPLICATE_WINDOW);
        let has_log = self.read_log(round, &answers, monitor);
        events.into_iter().for_each(|event| self.handle(event, round, has_log));
        self.handle_recovery_actions(round, &answers);
        if let Some(latest) = round.latest {
            self.handle_scan(latest, round);
            self.recovery.note_requests(&mut self.faults, latest, &answers);
            self.clear(latest, &answers, &round.overrides);
        }
        if is_owner() {
            self.fault_list.store(&self.faults);
            if self.fault_list.is_saved {
                self.log.save();
            }
        }
        self.announce(round.latest.unwrap_or(round.watched), &answers.into_keys().collect());
    }

    /// Handles the new XIDs in the kernel log. Returns whether the log could be read.
    fn read_log(
        &mut self,
        round: &Round<'_>,
        answers: &Answers,
        mut monitor: Option<&mut HealthMonitor>,
    ) -> bool {
        let node = round.latest.unwrap_or(round.watched);
        let read = self.log.read(&node.boot_id, &round.overrides.repaired);
        if let Err(cause) = &read {
            let path = self.log.source.display();
            let message = format!("XIDs may go unnoticed: cannot read the kernel log {path}: {cause}");
            self.warn_rarely("GpuUnwatched", message);
        }
        let gpu_of = |xid: &LoggedXid| {
            let mut gpus = node.known_gpus();
            gpus.find(|gpu| gpu.pci_address.is_some_and(|address| address.to_string() == xid.address))
        };
        self.log.note_unwatched(|xid| gpu_of(xid).is_none());
        // Some XIDs must wait until the GPU answers: a replayed one needs the GPU's recovery action, and one on a MIG
        // instance needs the instance's placement.
        let is_due = |xid: &LoggedXid| {
            let needs_an_answer = xid.is_replayed || xid.instance_id.is_some();
            gpu_of(xid).is_some_and(|gpu| !needs_an_answer || answers.contains_key(&gpu.uuid))
        };
        for xid in self.log.take(is_due) {
            let Some(gpu) = gpu_of(&xid) else { continue };
            self.metrics.count_xids(&gpu_name(gpu), &gpu.uuid, xid.code, xid.count);
            if xid.is_replayed && !self.is_still_a_fault(&xid, gpu, answers, &round.overrides) {
                if self.xids.contains(&xid.code) {
                    let (name, code) = (gpu_name(gpu), xid.code);
                    let message = format!(
                        "{name} logged XID {code} while it was not watched, and stays schedulable: it needs no recovery now"
                    );
                    self.warn_rarely("GpuXid", message);
                }
                continue;
            }
            let locate = |id| {
                let known = gpu.mig.instances.iter().find(|instance| instance.id == id);
                let asked = monitor.as_mut().and_then(|monitor| monitor.locate(&gpu.uuid, id));
                asked.or(known.map(|instance| instance.placement))
            };
            let placement = xid.instance_id.and_then(locate);
            self.logged.push((DeviceLocation { gpu: gpu.uuid.clone(), placement }, xid.code, Instant::now()));
            self.handle_xid(gpu, placement, xid.code, round);
        }
        read.is_ok()
    }

    /// Whether a replayed XID is still a fault, because no reset or repair has followed it.
    fn is_still_a_fault(
        &self,
        xid: &LoggedXid,
        gpu: &Gpu,
        answers: &Answers,
        overrides: &NodeOverrides,
    ) -> bool {
        let repairs = overrides.repairs_of(gpu);
        let is_unrepaired = repairs.iter().all(|entry| xid.earlier_repairs.contains(entry));
        let action =
            answers.get(&gpu.uuid).copied().flatten().filter(|action| *action != RecoveryAction::UNKNOWN);
        // A pending row remap shows that the GPU has not been reset, since a reset completes the remap.
        let is_unreset =
            gpu.remap == Some(Remap::Pending) || action.map_or(is_unrepaired, RecoveryAction::is_a_fault);
        (self.xids.contains(&xid.code) || may_be_fatal(xid.code)) && is_unreset
    }

    fn handle(&mut self, event: HealthEvent, round: &Round<'_>, has_log: bool) {
        match event {
            HealthEvent::Probe(_, Ok(_)) => {}
            HealthEvent::Probe(gpu, Err(error)) => {
                if let Some(gpu) = round.watched.inventory.gpu(&gpu).filter(|_| round.latest.is_some()) {
                    self.raise(gpu, None, cause_of(&error));
                }
            }
            HealthEvent::Xid { gpu, code, placement } => {
                let Some(gpu) = round.watched.inventory.gpu(&gpu) else { return };
                // Count from the kernel log if possible: it has each XID once, while NVML may send no event or one for
                // each channel.
                if !has_log {
                    self.metrics.count_xids(&gpu_name(gpu), &gpu.uuid, code, 1);
                }
                let location = DeviceLocation { gpu: gpu.uuid.clone(), placement };
                if !self.logged.iter().any(|(at, logged, _)| (at, *logged) == (&location, code)) {
                    self.handle_xid(gpu, placement, code, round);
                }
            }
            HealthEvent::EventsUnavailable(cause) => {
                self.warn_rarely("GpuUnwatched", format!("XIDs may go unnoticed: {cause}"))
            }
        }
    }

    fn handle_xid(&mut self, gpu: &Gpu, placement: Option<Placement>, code: u64, round: &Round<'_>) {
        match code {
            // This XID is also logged when the recovery action returns to none, so rely on the probe, which reads the
            // action.
            RECOVERY_ACTION_CHANGED => {}
            _ if self.xids.contains(&code) => self.raise_xid(gpu, placement, code, round),
            _ => {
                self.suspects.extend(may_be_fatal(code).then(|| (gpu.uuid.clone(), (code, Instant::now()))));
                let unless = if may_be_fatal(code) { ", unless the driver asks for a recovery" } else { "" };
                self.warn_rarely(
                    "GpuXid",
                    format!("{} reported XID {code}, and stays schedulable{unless}", gpu_name(gpu)),
                );
            }
        }
    }

    fn handle_recovery_actions(&mut self, round: &Round<'_>, answers: &Answers) {
        self.suspects.retain(|_, (_, at)| at.elapsed() < EVENT_INTERVAL);
        for gpu in &round.watched.inventory.gpus {
            let action = answers.get(&gpu.uuid).copied().flatten();
            let Some(action) = action.filter(|action| *action != RecoveryAction::NONE) else { continue };
            if self.has_xid_fault(gpu, |_| true) {
                continue;
            }
            if action.is_a_fault() && self.follows_recovery_action {
                let code = self.suspects.remove(&gpu.uuid).map_or(RECOVERY_ACTION_CHANGED, |(code, _)| code);
                self.raise_xid(gpu, None, code, round);
            } else {
                self.warn_rarely("GpuXid", format!("{} stays schedulable, though {action}", gpu_name(gpu)));
            }
        }
    }

    fn handle_scan(&mut self, latest: &NodeSnapshot, round: &Round<'_>) {
        for gpu in &latest.unresponsive {
            if let Some(error) = latest.inventory.silent.get(&gpu.index) {
                self.raise(gpu, None, cause_of(error));
            }
        }
        // A failed row remap is a fault even without its XID, which may have been logged in an earlier boot.
        for gpu in latest.inventory.gpus.iter().filter(|gpu| gpu.remap == Some(Remap::Failed)) {
            if self.xids.contains(&REMAP_FAILED) && !self.has_xid_fault(gpu, |code| code == REMAP_FAILED) {
                self.raise_xid(gpu, None, REMAP_FAILED, round);
            }
        }
    }

    fn has_xid_fault(&self, gpu: &Gpu, is_wanted: impl Fn(u64) -> bool) -> bool {
        let whole = DeviceLocation::whole(&gpu.uuid);
        self.faults.iter().any(|fault| fault.location == whole && fault.cause.xid().is_some_and(&is_wanted))
    }

    fn raise_xid(&mut self, gpu: &Gpu, placement: Option<Placement>, code: u64, round: &Round<'_>) {
        if placement.is_none() && code != RECOVERY_ACTION_CHANGED {
            // A probe may see the recovery action before the XID that explains it. Replace that fault with this one.
            self.faults.clear(|fault| {
                fault.location.gpu == gpu.uuid && fault.cause.xid() == Some(RECOVERY_ACTION_CHANGED)
            });
        }
        self.recovery.note_xid(gpu);
        let repairs = round.overrides.repairs_of(gpu);
        self.raise(
            gpu,
            placement,
            Cause::of_xid(code, &self.xids, round.watched.driver_load.clone(), repairs),
        );
    }

    fn raise(&mut self, gpu: &Gpu, placement: Option<Placement>, cause: Cause) {
        let since = Time(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default());
        let fault = Fault {
            location: DeviceLocation { gpu: gpu.uuid.clone(), placement },
            name: gpu_name(gpu),
            since,
            cause,
            asked_for: None,
            unknown: Default::default(),
        };
        if self.faults.raise(fault.clone()) {
            self.recovery.note_fault(gpu);
            self.unreported.push((fault, Instant::now(), true));
        }
    }

    fn clear(&mut self, node: &NodeSnapshot, answers: &Answers, overrides: &NodeOverrides) {
        let (cleared, obstacles) = self.recovery.clear(&mut self.faults, node, answers, overrides);
        for Fault { name, cause, .. } in &cleared {
            self.context.events.note("GpuRecovered", &format!("{name} has recovered from this: {cause}"));
        }
        self.metrics.repairs.note_recoveries(&cleared, &self.faults);
        obstacles.into_iter().for_each(|obstacle| self.warn_rarely("GpuUnhealthy", obstacle));
    }

    /// An XID's Event waits for the GPU's next probe, which tells the recovery action or that the GPU is lost.
    fn announce(&mut self, node: &NodeSnapshot, probed: &BTreeSet<String>) {
        self.unreported.retain_mut(|(raised, at, is_new)| {
            let is_it = |fault: &&Fault| {
                fault.location == raised.location
                    && fault.cause.xid() == raised.cause.xid()
                    && fault.cause.kind() == raised.cause.kind()
            };
            let Some(fault) = self.faults.iter().find(is_it) else { return false };
            let is_probed = !std::mem::take(is_new) && probed.contains(&fault.location.gpu);
            let is_known = fault.cause.xid().is_none() || fault.asked_for.is_some() || is_probed;
            if !is_known && at.elapsed() < ANNOUNCEMENT_LIMIT {
                return true;
            }
            announce(&self.context, fault, node, is_listed(&self.xids, fault), self.repair);
            false
        });
    }

    /// The GPUs that no monitor may keep open, because they wait for a reset.
    pub fn closed_gpus(&self) -> BTreeSet<String> {
        let needs_reset = |fault: &&Fault| fault.location.placement.is_none() && fault.cause.xid().is_some();
        self.faults.iter().filter(needs_reset).map(|fault| fault.location.gpu.clone()).collect()
    }

    pub fn warn_rarely(&mut self, reason: &str, message: String) {
        self.warned_at.retain(|_, at| at.elapsed() < EVENT_INTERVAL);
        if !self.warned_at.contains_key(&message) {
            self.context.events.warn(reason, &message);
            self.warned_at.insert(message, Instant::now());
        }
    }
}

fn cause_of(error: &NvmlError) -> Cause {
    match error {
        NvmlError::Hung(_) | NvmlError::Stuck => Cause::Hung,
        other => Cause::Lost(other.to_string()),
    }
}
