//! Decides which `nvidia-imex` the node's IMEX pod runs, and finds out whether a job could start on the node.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use imex::{DaemonSpec, Request, State, Status};
use model::domains::{Clique, NodeReport, Shared};
use node::{NodeSnapshot, NodeState};
use nvidia::Fabric;
use process::Fatal;
use process::cluster::{Mirror, mirror};

use super::context::Context;
use super::daemon::{self, check_hosts_daemon};
use super::jobs::Jobs;
use super::settings::Daemon;
use crate::pod_replacement::Daemons;

const QUICK_ROUND: Duration = Duration::from_millis(500);
const SLOW_ROUND: Duration = Duration::from_secs(5);

pub struct Keeper {
    context: Arc<Context>,
    /// The node's clique, and a watch on that clique's ConfigMap alone.
    clique: Option<(String, Mirror<Clique>)>,
    /// How many of the supervisor's failures have been reported.
    failures: Option<u64>,
}

/// What the node's daemon should be.
enum Wanted {
    Running(DaemonSpec),
    /// It stops once the node has no job.
    Stopped,
    /// Nothing certain is known, so the daemon stays as it is.
    Unchanged,
}

impl Keeper {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, clique: None, failures: None }
    }

    /// The time until the next round.
    pub fn pause(&self) -> Duration {
        if self.clique.is_some() { QUICK_ROUND } else { SLOW_ROUND }
    }

    /// Fills in the report's clique, slot, start time and problem.
    pub async fn round(&mut self, state: &NodeState, report: &mut NodeReport) {
        let fabric = state.ready().map(NodeSnapshot::fabric);
        match &fabric {
            Some(Fabric::Ready(clique)) => report.clique = Some(clique.clone()),
            Some(Fabric::Absent) => report.clique = None,
            _ => {}
        }
        report.problem = match (state, &fabric) {
            (NodeState::Unavailable(cause) | NodeState::Maintenance(cause), _) => {
                Some(format!("the NVIDIA driver can't be used: {cause}"))
            }
            _ if report.has_go_claims => Some(
                "the Go driver's daemon still serves a job here; new pods can start when that job has ended"
                    .into(),
            ),
            (_, Some(fabric @ (Fabric::Starting | Fabric::Broken(_)))) => Some(fabric.to_string()),
            _ => None,
        };
        let context = self.context.clone();
        let node = state.ready().filter(|_| report.problem.is_none() && report.clique.is_some());
        let problem = match &context.settings.daemon {
            Daemon::Own(_) => self.keep(state, node, report).unwrap_or_else(|error| Some(error.to_string())),
            Daemon::OfTheHost(socket) => {
                let stopped = self.apply(Wanted::Stopped, None).err().map(|error| error.to_string());
                stopped.or(async { check_hosts_daemon(node?, socket).await.err() }.await)
            }
        };
        report.problem = report.problem.take().or(problem);
    }

    /// `node` is given if its fabric is ready and nothing else is in the way. Returns the daemon's problem.
    fn keep(
        &mut self,
        state: &NodeState,
        node: Option<&NodeSnapshot>,
        report: &mut NodeReport,
    ) -> Result<Option<String>, Fatal> {
        let clique = self.follow(report.clique.as_deref());
        let (context, imex) = (self.context.clone(), self.context.settings.imex.clone());
        let is_unwanted =
            matches!(state, NodeState::Maintenance(_)) || report.has_go_claims || report.clique.is_none();
        let (wanted, mut problem) = match node {
            _ if is_unwanted => (Wanted::Stopped, None),
            Some(node) if self.is_paused(node) => (Wanted::Stopped, Some("a GPU is being reset".into())),
            Some(node) => match (daemon::spec(&context, node, clique.as_ref()), imex.request.read()) {
                (Ok(spec), _) => (Wanted::Running(spec), None),
                // The API server or the controller is away, which a running daemon outlasts.
                (Err(_), Ok(Some(_))) if clique.is_none() => (Wanted::Unchanged, None),
                (Err(cause), _) => (Wanted::Unchanged, Some(cause)),
            },
            None => (Wanted::Unchanged, None),
        };
        problem = problem.or(self.apply(wanted, report.clique.as_deref().map(|id| (id, clique.as_ref())))?);

        let status = imex.status()?;
        (report.slot, report.started) = (imex.request.read()?.map(|request| request.daemon.slot), None);
        let mut daemon_problem = status.problem().filter(|_| node.is_some());
        if let Status::Supervised(_, daemon) = &status {
            report.started = daemon.started;
            if daemon.state == State::Failed {
                daemon_problem = daemon::other_daemon(&context, &daemon.pod).or(daemon_problem);
            }
            // Report each crash, because it ends the node's jobs, and the daemon may be back before the node's report shows it.
            let earlier = self.failures.replace(daemon.failures);
            if earlier.is_some_and(|earlier| earlier < daemon.failures) && !Jobs(context.clone()).is_idle() {
                let message =
                    format!("{}. Restart the multi-node jobs that ran on this node", daemon.last_failure);
                context.events.warn("ImexDaemonFailed", &message);
            }
        }
        Ok(problem.or(daemon_problem))
    }

    /// Watches the clique with this ID, and returns it if it is known.
    fn follow(&mut self, id: Option<&str>) -> Option<Clique> {
        if self.clique.as_ref().map(|(watched, _)| watched.as_str()) != id {
            let watch = |id: &str| {
                let name = format!("metadata.name={}", Clique::name_for(id));
                (id.into(), mirror(self.context.config_maps(), &name, |map| Clique::from_config_map(&map)))
            };
            self.clique = id.map(watch);
        }
        let (id, mirror) = self.clique.as_ref()?;
        mirror.borrow().as_ref()?.values().find(|clique| clique.id == *id).cloned()
    }

    /// Whether the reset of a GPU needs the daemon to close that GPU.
    fn is_paused(&self, node: &NodeSnapshot) -> bool {
        let (imex, repairs) = (&self.context.settings.imex, &self.context.settings.gpu_store.repairs);
        let is_in_reset = |gpu: &String| repairs.is_under_way(gpu, &node.driver_load).unwrap_or(false);
        let has_begun = repairs.gpus().is_ok_and(|gpus| gpus.iter().any(is_in_reset));
        if has_begun {
            imex.end_the_pause();
        }
        has_begun || imex.is_pause_asked_for()
    }

    /// Changes the request as far as the node's jobs allow. `clique` is the node's clique, with its members if they
    /// are known. Returns a problem if the daemon has to stay in a form that its peers would refuse.
    fn apply(
        &self,
        wanted: Wanted,
        clique: Option<(&str, Option<&Clique>)>,
    ) -> Result<Option<String>, Fatal> {
        let (settings, jobs) = (&self.context.settings, Jobs(self.context.clone()));
        let (file, members) = (&settings.imex.request, clique.and_then(|(_, members)| members));
        let peers = members
            .map(|clique| clique.slots.iter().map(|(index, slot)| (*index, slot.peer.clone())).collect());
        // No job survives a reload of the driver or a move to another clique.
        let is_void = |daemon: &DaemonSpec| {
            let load = settings.host.kernel().driver_load();
            // A part that could not be read is empty, and shows no reload.
            let mut parts = load.split(' ').zip(daemon.driver_load.split(' '));
            parts.any(|(now, then)| now != then && !now.is_empty() && !then.is_empty())
                || clique.is_some_and(|(id, _)| id != daemon.clique)
        };
        let current = match file.read() {
            Ok(Some(request)) if is_void(&request.daemon) => file.remove().map(|()| None)?,
            Err(_) if let Some(_lock) = jobs.lock_if_idle()? => file.remove().map(|()| None)?,
            other => other?,
        };
        let state = match settings.imex.status()? {
            Status::Supervised(_, report) => Some(report.state),
            Status::Unwanted | Status::Unsupervised => None,
        };
        let start = |daemon: &DaemonSpec| {
            let id = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string();
            file.write(&Request { id, daemon: daemon.clone(), peers: peers.clone().unwrap_or_default() })
        };
        let Some(current) = current else {
            if let Wanted::Running(daemon) = &wanted {
                start(daemon)?;
            }
            return Ok(None);
        };
        let mut problem = None;
        match &wanted {
            Wanted::Stopped if let Some(_lock) = jobs.lock_if_idle()? => {
                return Ok(file.remove().map(|()| None)?);
            }
            Wanted::Running(daemon) if *daemon != current.daemon || state == Some(State::Unresponsive) => {
                let lock = jobs.lock_if_idle()?;
                if lock.is_some() || state == Some(State::Failed) {
                    return Ok(start(daemon).map(|()| None)?);
                }
                problem =
                    ((daemon.slot, daemon.size) != (current.daemon.slot, current.daemon.size)).then(|| {
                        "nvidia-imex needs a restart for its place in the clique, once the node has no job"
                            .into()
                    });
            }
            _ => {}
        }
        if let Some(peers) = peers.filter(|peers| *peers != current.peers) {
            file.write(&Request { peers, ..current })?;
        }
        Ok(problem)
    }
}
