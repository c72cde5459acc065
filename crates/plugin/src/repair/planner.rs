//! Makes the plan from the faults, the holders, the `reset` annotation and each GPU's history of repairs.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::PoisonError;

use kubelet_plugin::NodeMetadata;
use model::devices::gpu_name;
use model::eviction::{EvictionRequest, MAX_PODS, PodId, simultaneous};
use model::faults::{Cause, Fault, Faults};
use model::overrides::{MAX_REPORTED_ENTRIES, REPAIRED, RESET, entries, names_gpu};
use model::record::HeldDevice;
use model::repair::{Moment, Need, Repair, RepairMode, reset_peers};
use node::NodeSnapshot;
use nvidia::Gpu;
use process::Fatal;

use super::plan::{Job, Plan};
use super::shared::{Repairer, now};

/// No pod is evicted for a younger fault, so that faults which come together are seen together.
const GATHERING_SECONDS: u64 = 3;

struct Planner<'a> {
    repairer: &'a Repairer,
    node: &'a NodeSnapshot,
    faults: &'a Faults,
    requests: Vec<String>,
    now: Moment,
    plan: Plan,
}

/// Also updates the GPUs' histories, so it may block.
pub fn plan(repairer: &Repairer, node: &NodeSnapshot, metadata: &NodeMetadata) -> Plan {
    let (faults, requests) =
        (repairer.context.faults.borrow().clone(), entries(&metadata.annotations, RESET));
    let mut planner =
        Planner { repairer, node, faults: &faults, requests, now: now(node), plan: Plan::default() };
    let last = repairer.plan.borrow().clone();
    let mut gpus = last.withdrawn.clone();
    gpus.extend(repairer.context.store.repairs.gpus().unwrap_or_default());
    let is_requested = |gpu: &&Gpu| planner.requests.iter().any(|entry| names_gpu(entry, gpu));
    gpus.extend(node.known_gpus().filter(is_requested).map(|gpu| gpu.uuid.clone()));
    for key in [RESET, REPAIRED] {
        let unmatched = entries(&metadata.annotations, key)
            .into_iter()
            .filter(|entry| !node.known_gpus().any(|gpu| names_gpu(entry, gpu)));
        planner.plan.reports.extend(unmatched.take(MAX_REPORTED_ENTRIES).map(|entry| {
            format!(
                "{key} has {entry:.80?}, which is the name, UUID or PCI address of no GPU here that answers"
            )
        }));
    }
    let mut fault_times = repairer.fault_times.lock().unwrap_or_else(PoisonError::into_inner);
    for fault in faults.iter().filter(|fault| is_current(fault, node)) {
        gpus.insert(fault.location.gpu.clone());
        fault_times.insert(fault.location.gpu.clone(), fault.since.0.as_second());
    }
    let times = Vec::from_iter(fault_times.values().copied());
    drop(fault_times);
    for uuid in gpus {
        if let Err(cause) = planner.add(&uuid, &times) {
            planner.plan.reports.push(format!("cannot plan the repair of {uuid}: {cause}"));
            planner.plan.keep(&last, &uuid);
        }
    }
    planner.plan
}

/// The fault tracker needs a moment to clear what a reboot has ended, and it keeps the faults of removed cards.
fn is_current(fault: &Fault, node: &NodeSnapshot) -> bool {
    let has_unknown_gpu = node.inventory.silent.len() + node.inventory.unlisted > node.unresponsive.len();
    (has_unknown_gpu || node.known_gpu(&fault.location.gpu).is_some())
        && match &fault.cause {
            Cause::Xid { driver_load, .. } => {
                *driver_load == node.driver_load || node.inventory.gpu(&fault.location.gpu).is_none()
            }
            Cause::Lost(_) | Cause::Hung => node.inventory.gpu(&fault.location.gpu).is_none(),
            Cause::Unknown(_) => false,
        }
}

impl Planner<'_> {
    fn add(&mut self, uuid: &str, fault_times: &[i64]) -> Result<(), Fatal> {
        let (settings, gpu) = (self.repairer.settings, self.node.known_gpu(uuid));
        let faults = Vec::from_iter(self.faults.of(uuid).filter(|fault| is_current(fault, self.node)));
        let since = faults.last().map(|fault| fault.since.0.as_second());
        let is_one_of_many = since
            .is_some_and(|since| simultaneous(since, fault_times.iter().copied()) > settings.max_faulty_gpus);
        let (repair, need) = self.update_history(uuid, &faults, since, is_one_of_many)?;

        let name = gpu.map(gpu_name).or(faults.first().map(|fault| fault.name.clone())).unwrap_or_default();
        match &need {
            Some(Need::Reboot(why)) => {
                self.plan.reboots.push(format!("{name} ({uuid}) needs a reboot: {why}"))
            }
            Some(Need::Replacement(why)) => {
                self.plan.replacements.push(format!("{name} ({uuid}) must be replaced: {why}"))
            }
            Some(Need::Reset) | None => {}
        }
        // Evicting a faulty partition's pods would not free the GPU.
        let is_whole = faults.iter().any(|fault| fault.location.placement.is_none());
        if let Some(since) =
            since.filter(|_| settings.mode == RepairMode::Evict && need.is_some() && is_whole)
        {
            self.add_evictions(uuid, &name, &faults, since, repair.suspected_since.is_some())?;
        }
        gpu.map_or(Ok(()), |gpu| {
            self.add_job(gpu, &repair, need == Some(Need::Reset) && settings.mode > RepairMode::Observe)
        })
    }

    /// Whether the GPU's last reset is under way, or so recent that the fault tracker may still clear the fault.
    fn is_settling(&self, uuid: &str, repair: &Repair) -> bool {
        let (interval, last) = (self.repairer.settings.reset_interval, self.repairer.last_reset(uuid));
        repair.attempts.last().is_some_and(|attempt| attempt.at.abs_diff(self.now.at) < interval.as_secs())
            || last.map_or(repair.restore.is_some(), |reset| {
                reset.restored.is_some_and(|at| at.elapsed() < interval)
            })
    }

    /// Forgets what has expired, and notes what must outlast a restart.
    fn update_history(
        &mut self,
        uuid: &str,
        faults: &[&Fault],
        since: Option<i64>,
        is_one_of_many: bool,
    ) -> Result<(Repair, Option<Need>), Fatal> {
        let (node, now, repairs) = (self.node, &self.now, &self.repairer.context.store.repairs);
        if let Err(store::Error::Io(_, cause)) = repairs.get(uuid)
            && cause.kind() == ErrorKind::InvalidData
        {
            self.plan
                .reports
                .push(format!("the history of the resets of {uuid} starts again, because {cause}"));
            repairs.forget(uuid)?;
        }
        let mut need = None;
        let repair = repairs.update(uuid, |repair| {
            let restored = self.repairer.last_reset(uuid).and_then(|reset| reset.restored);
            let is_rescanned = restored.is_some_and(|at| at < node.scanned_at);
            repair.attempts.retain(|attempt| attempt.is_recent(now));
            repair.served.retain(|entry| self.requests.contains(entry));
            repair.unsupported_in.take_if(|boot_id| *boot_id != now.boot_id);
            repair.restore.take_if(|restore| is_rescanned || restore.driver_load != node.driver_load);
            repair.suspected_since = since.filter(|_| is_one_of_many || repair.suspected_since.is_some());
            repair.reboot_asked.take_if(|asked| !asked.is_recent(now));
            let max_resets =
                Some(self.repairer.settings.max_resets).filter(|_| !self.is_settling(uuid, repair));
            need = repair.need(faults, node.known_gpu(uuid), max_resets, now);
            match need {
                Some(Need::Reboot(_)) => {
                    repair.reboot_asked = repair.reboot_asked.take().or(Some(now.clone()))
                }
                // Otherwise the GPU's replacement would expire, and the node would reboot each day.
                Some(Need::Replacement(_)) => repair
                    .reboot_asked
                    .iter_mut()
                    .filter(|asked| now.at - asked.at > 3600)
                    .for_each(|asked| asked.at = now.at),
                Some(Need::Reset) | None => {}
            }
        })?;
        Ok((repair, need))
    }

    fn add_evictions(
        &mut self,
        uuid: &str,
        name: &str,
        faults: &[&Fault],
        since: i64,
        is_suspected: bool,
    ) -> Result<(), Fatal> {
        let (context, mut pods) = (&self.repairer.context, BTreeSet::new());
        for record in context.holders_of(uuid)? {
            // A claim that tolerates the faults is there to diagnose them.
            let tolerates = |device: &HeldDevice| {
                faults.iter().all(|fault| fault.is_tolerated_by(context.store.driver, &device.tolerations))
            };
            if !record.owned().filter(|device| device.uuid == uuid).all(tolerates) {
                pods.extend(record.pods.into_iter().map(|pod| PodId {
                    namespace: record.namespace.clone(),
                    name: pod.name,
                    uid: pod.uid,
                }));
            }
        }
        self.plan.is_waiting |= !pods.is_empty();
        if is_suspected && !pods.is_empty() {
            let limit = self.repairer.settings.max_faulty_gpus;
            self.plan.reports.push(format!(
                "no pod is evicted for {name}: more than {limit} of this node's GPUs have failed at once, so the detection may be wrong. Check the GPUs, and delete their pods yourself"
            ));
        } else if !pods.is_empty() && self.now.at.abs_diff(since) >= GATHERING_SECONDS {
            let request = self.plan.eviction.get_or_insert(EvictionRequest { since, pods: Vec::new() });
            pods.extend(std::mem::take(&mut request.pods));
            *request = EvictionRequest {
                since: request.since.max(since),
                pods: pods.into_iter().take(MAX_PODS).collect(),
            };
        }
        Ok(())
    }

    fn add_job(&mut self, gpu: &Gpu, repair: &Repair, needs_reset: bool) -> Result<(), Fatal> {
        let (name, last) = (gpu_name(gpu), self.repairer.last_reset(&gpu.uuid));
        let is_new = |entry: &&String| names_gpu(entry, gpu) && !repair.served.contains(entry);
        let requests = Vec::from_iter(self.requests.iter().filter(is_new).cloned());
        if !needs_reset && requests.is_empty() && repair.restore.is_none() {
            return Ok(());
        }
        self.plan.is_waiting = true;
        // A faulty GPU keeps its taint until its reset can start. A healthy one is withdrawn, so that it becomes idle.
        self.plan
            .withdrawn
            .extend((!requests.is_empty() || repair.restore.is_some()).then(|| gpu.uuid.clone()));
        if last.and_then(|reset| reset.restored).is_some_and(|at| at >= self.node.scanned_at) {
            return Ok(());
        }
        let has_attempts_left = repair.attempts.len() < self.repairer.settings.max_resets.get();
        let is_automatic = needs_reset && has_attempts_left && !self.is_settling(&gpu.uuid, repair);
        let mut job = Job { is_automatic, requests, peers: Vec::new() };
        if job.resets() {
            match self.idle_peers(gpu)? {
                Ok(peers) => job.peers = peers,
                Err(obstacle) => {
                    self.plan.reports.push(format!("{name} is not yet reset: {obstacle}"));
                    job = Job::default();
                }
            }
        }
        if job.resets() || repair.restore.is_some() {
            self.plan.withdrawn.extend(job.peers.iter().chain([&gpu.uuid]).cloned());
            self.plan.jobs.insert(gpu.uuid.clone(), job);
        }
        Ok(())
    }

    /// The peers that the GPU's reset includes, or why the reset can't start.
    fn idle_peers(&self, gpu: &Gpu) -> Result<Result<Vec<String>, String>, Fatal> {
        let peers = match reset_peers(gpu, &self.node.inventory) {
            Ok(peers) => peers,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        if !gpu.has_fabric && self.node.unregistered.contains_key(&gpu.uuid) {
            return Ok(Err(
                "on NVSwitches, an Ampere GPU can be reset alone only while nv-fabricmanager runs".into(),
            ));
        }
        for member in [gpu].into_iter().chain(peers.iter().copied()) {
            if let Some(record) = self.repairer.context.holders_of(&member.uuid)?.first() {
                let peer = format!("its NVLink peer {}, which must be reset with it", gpu_name(member));
                return Ok(Err(format!(
                    "claim {} holds {}",
                    record.title(),
                    if member.uuid == gpu.uuid { "it" } else { &peer }
                )));
            }
        }
        Ok(Ok(peers.iter().map(|peer| peer.uuid.clone()).collect()))
    }
}
