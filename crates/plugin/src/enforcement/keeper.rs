//! Reconciles the device rules with the node's pods. Each round starts from the rules that the kernel has, so it
//! repairs whatever a kill, a reboot or another plugin pod left behind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use device_cgroup::{CgroupId, Mode, Policy, Rules};
use model::LogOnce;
use node::NodeState;
use prepare::Context;

use super::adoption::ClaimUids;
use super::cgroups::{OwnCgroups, PodCgroup};
use super::error::Error;
use super::guards::Guarded;
use super::pods::{Pod, Pods};
use super::report::Report;

const INTERVAL: Duration = Duration::from_secs(2);
/// The interval while an exempt pod is waiting for its cgroup. No watch reports that the cgroup has appeared.
const FAST_INTERVAL: Duration = Duration::from_millis(100);
/// How long it may take for a container, created just before its CDI spec got the hook, to show in its pod's status.
const POD_STATUS_DELAY: Duration = Duration::from_secs(3);

/// The steps towards enforcing. The switch to denying comes only with the last, so running pods keep their devices.
#[derive(Clone, Copy)]
enum Stage {
    /// Some CDI specs may still lack the grant hook.
    Unhooked,
    /// Every CDI spec has had the hook since this time, so newer containers get their grants from it.
    Hooked(Instant),
    /// The older containers have their grants too.
    Active,
}

pub struct Keeper {
    mode: Mode,
    exempt_namespaces: Vec<String>,
    own_cgroups: OwnCgroups,
    context: Arc<Context>,
    _ownership: Arc<dyn Send + Sync>,
    stage: Stage,
    guarded: Guarded,
    /// The policy that this process installed last.
    installed: Option<Policy>,
    /// The running containers to which this process has granted their claimed devices.
    adopted: BTreeSet<CgroupId>,
    report: Report,
    failures: LogOnce,
}

/// A pod that has a cgroup.
type Placed<'a> = (&'a str, &'a Pod, &'a PodCgroup);

impl Keeper {
    pub fn new(
        mode: Mode,
        exempt_namespaces: Vec<String>,
        own_cgroups: OwnCgroups,
        context: Arc<Context>,
        report: Report,
        ownership: Arc<dyn Send + Sync>,
    ) -> Self {
        Self {
            mode,
            exempt_namespaces,
            own_cgroups,
            context,
            _ownership: ownership,
            stage: Stage::Unhooked,
            guarded: Guarded::default(),
            installed: None,
            adopted: BTreeSet::new(),
            report,
            failures: LogOnce::default(),
        }
    }

    /// Returns the pause before the next round, or the reason why this node can't have device rules.
    pub fn round(&mut self, pods: Option<&Pods>, claims: &ClaimUids) -> Result<Duration, Error> {
        let mut failures = Vec::new();
        let pause = match self.try_round(pods, claims, &mut failures) {
            Ok(pause) => pause,
            Err(error) if error.is_final() => return Err(error),
            Err(error) => {
                failures.push(error);
                INTERVAL
            }
        };
        let failures =
            failures.iter().map(|cause| format!("enforcement is not up to date: {cause}")).collect();
        let events = &self.context.events;
        self.failures.new_messages(failures).for_each(|failure| events.warn("EnforcementFailing", failure));
        Ok(pause)
    }

    /// An error that concerns one pod goes into `failures`, and does not stop the work on other pods.
    fn try_round(
        &mut self,
        pods: Option<&Pods>,
        claims: &ClaimUids,
        failures: &mut Vec<Error>,
    ) -> Result<Duration, Error> {
        let (context, state) = (self.context.clone(), self.context.states.borrow().clone());
        let has_scanned = !matches!(state, NodeState::Unknown);
        let bindings = context.store.vfio_bindings.all(|| context.kernel.boot_id().unwrap_or_default())?;
        self.guarded = Guarded::of(&context.kernel, &context.bus(), &Vec::from_iter(bindings.into_keys()));
        let rules = self.rules()?;
        if matches!(self.stage, Stage::Unhooked) {
            match prepare::refresh_hooks(&context) {
                Ok(true) => self.stage = Stage::Hooked(Instant::now()),
                Ok(false) => {}
                Err(error) => failures.push(error.into()),
            }
        }

        let Some(pods) = pods else { return Ok(INTERVAL) };
        let cgroups = self.own_cgroups.pods()?;
        let placed: Vec<Placed<'_>> =
            pods.iter().filter_map(|(uid, pod)| Some((uid.as_str(), pod, cgroups.get(uid)?))).collect();
        self.report.note_pods(placed.iter().map(|(_, pod, cgroup)| (cgroup.id, *pod)));
        for (uid, _, PodCgroup { cgroup, .. }) in &placed {
            failures.extend(unless_gone(rules.set_exempt(cgroup, self.is_exempt(uid, pods))).err());
        }
        // The Go driver's claims have no records until the first scan has taken them over.
        if has_scanned && !context.store.takeover.is_due() {
            self.adopt(&rules, &placed, claims, failures);
            // Switch modes only if every grant succeeded, or a pod with a missing grant would lose its devices.
            let is_safe = failures.is_empty() || rules.mode() == self.mode;
            if is_safe && matches!(self.stage, Stage::Hooked(since) if since.elapsed() >= POD_STATUS_DELAY) {
                self.activate()?;
            }
        }
        self.report_changes(&rules)?;
        Ok(self.pause(pods, &cgroups))
    }

    /// Finds or installs the rules, in the strictest mode that is both configured and safe at this stage.
    fn rules(&mut self) -> Result<Rules, Error> {
        let found = match Rules::find(&self.own_cgroups.root) {
            // A rollback left a newer release's rules. Reinstalling leaves a few seconds without rules, but takes no
            // device from any pod.
            Err(device_cgroup::Error::UnknownFormat(_)) => {
                Rules::remove(&self.own_cgroups.root).map(|_| None)?
            }
            found => found?,
        };
        let hook = &self.context.grant_hook.program;
        if self.installed.is_none() || !hook.exists() {
            driver_volume::install_program(&node::hook_source().map_err(Error::NoHook)?, hook)?;
        }
        let Some(rules) = found else {
            (self.stage, self.adopted) = (Stage::Unhooked, BTreeSet::new());
            return self.install(Mode::Audit);
        };
        let mode = match (self.mode, self.stage) {
            (Mode::Enforce, Stage::Unhooked | Stage::Hooked(_)) => rules.mode(),
            (wanted, _) => wanted,
        };
        let is_stale = self.installed != Some(self.policy(mode));
        if mode != rules.mode() || is_stale { self.install(mode) } else { Ok(rules) }
    }

    fn policy(&self, mode: Mode) -> Policy {
        Policy { mode, guards: self.guarded.guards() }
    }

    fn install(&mut self, mode: Mode) -> Result<Rules, Error> {
        let policy = self.policy(mode);
        let rules = Rules::install(&self.own_cgroups.root, &policy)?;
        rules.set_exempt(&self.own_cgroups.own_pod, true)?;
        self.installed = Some(policy);
        Ok(rules)
    }

    fn activate(&mut self) -> Result<(), Error> {
        self.install(self.mode)?;
        self.stage = Stage::Active;
        let message = match self.mode {
            Mode::Audit => "enforcement is active: opens of unclaimed devices are reported, but not denied",
            Mode::Enforce => "enforcement is active: opens of unclaimed devices are denied",
        };
        self.context.events.note("EnforcementActive", message);
        Ok(())
    }

    fn is_exempt(&self, uid: &str, pods: &Pods) -> bool {
        let Some(pod) = pods.get(uid) else { return false };
        uid == self.own_cgroups.own_uid
            || self.exempt_namespaces.contains(&pod.namespace)
            || pods.get(&self.own_cgroups.own_uid).is_some_and(|own| own.is_of_same_release(pod))
    }

    /// Grants each running container its claimed devices. A grant on the pod's cgroup would also reach the containers
    /// that list no claim.
    fn adopt(&mut self, rules: &Rules, placed: &[Placed<'_>], claims: &ClaimUids, failures: &mut Vec<Error>) {
        let earlier = std::mem::take(&mut self.adopted);
        for (uid, pod, pod_cgroup) in placed {
            for container in &pod.containers {
                let Some((id, cgroup)) = pod_cgroup.container(&container.id) else { continue };
                let grant = || {
                    let devices = claims.devices_of((uid, pod), container, &self.context)?;
                    // An empty grant would take away what a hook granted in a child cgroup.
                    if devices.is_empty() {
                        return Ok(());
                    }
                    unless_gone(rules.grant(cgroup, &Vec::from_iter(devices)))
                };
                match if earlier.contains(id) { Ok(()) } else { grant() } {
                    Ok(()) => drop(self.adopted.insert(*id)),
                    Err(error) => failures.push(error),
                }
            }
        }
    }

    fn report_changes(&mut self, rules: &Rules) -> Result<(), Error> {
        let levels = rules.levels()?;
        let has_leftovers = levels.values().any(|level| level.cgroup.is_none());
        self.report.note_levels(levels, &self.guarded);
        // Before this stage, a container that is still waiting for its grants would be reported as a violator.
        if matches!(self.stage, Stage::Active) {
            for violation in rules.drain_violations()? {
                self.report.violation(&violation, &self.guarded);
            }
            if has_leftovers {
                rules.prune()?;
            }
        }
        Ok(())
    }

    fn pause(&self, pods: &Pods, cgroups: &BTreeMap<String, PodCgroup>) -> Duration {
        let is_awaited = |(uid, pod): (&String, &Pod)| {
            pod.is_pending && !cgroups.contains_key(uid) && self.is_exempt(uid, pods)
        };
        match self.stage {
            _ if pods.iter().any(is_awaited) => FAST_INTERVAL,
            Stage::Hooked(since) => {
                POD_STATUS_DELAY.checked_sub(since.elapsed()).map_or(INTERVAL, |left| left.min(INTERVAL))
            }
            _ => INTERVAL,
        }
    }
}

/// Ignores a missing cgroup, since a pod may end at any moment.
fn unless_gone(outcome: Result<(), device_cgroup::Error>) -> Result<(), Error> {
    match outcome {
        Err(device_cgroup::Error::NoCgroup(_)) => Ok(()),
        other => Ok(other?),
    }
}
