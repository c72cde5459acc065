//! The thread that reconciles one ID's daemon with its spec.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::running::Running;
use super::shared::Shared;
use super::{leftovers, nodes};
use crate::DaemonSpec;
use crate::daemon_spec::SpecFile;
use crate::error::Error;
use crate::files::failed_to;
use crate::run_directory::RunDirectory;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A daemon that has run this long is not crash-looping, so its backoff is reset.
const STABLE_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Worker {
    shared: Arc<Shared>,
    id: String,
    run_directory: RunDirectory,
    waker: SyncSender<()>,
    /// The run directory's lock. The daemon's processes inherit it.
    lock: Option<File>,
    /// The text of the spec file that `state` belongs to.
    spec: String,
    state: State,
    /// The pauses between failed starts.
    backoff: ExponentialBackoff,
}

enum State {
    Waiting { until: Instant },
    Running(Running),
}

impl Worker {
    pub(super) fn new(shared: Arc<Shared>, id: &str, waker: SyncSender<()>) -> Result<Self, Error> {
        Ok(Self {
            run_directory: shared.directory.run_directory(id)?,
            shared,
            id: id.into(),
            waker,
            lock: None,
            spec: String::new(),
            state: State::Waiting { until: Instant::now() },
            backoff: restart_backoff(),
        })
    }

    /// Returns once the spec is withdrawn, and the daemon's processes and run directory are gone.
    pub(super) fn run(mut self, wakes: &Receiver<()>) {
        let _span = tracing::info_span!("mps", id = self.id).entered();
        loop {
            let pause = match self.reconcile() {
                Ok(Some(pause)) => pause,
                Ok(None) if self.shared.retire(&self.id) => return,
                Ok(None) => continue,
                // Keep the daemon running after a file error, because stopping it would end its clients'
                // work.
                Err(error) => {
                    tracing::warn!(%error, "cannot reconcile the MPS daemon");
                    Duration::from_secs(1)
                }
            };
            let _ = wakes.recv_timeout(pause);
        }
    }

    /// Reconciles once, and returns the time until the next pass. `None` once the run directory is gone.
    fn reconcile(&mut self) -> Result<Option<Duration>, Error> {
        let Some(spec) = self.shared.directory.spec(&self.id)? else {
            self.stop()?;
            // Close this copy of the lock, so that the lock shows whether any of the daemon's processes is
            // still exiting.
            self.lock = None;
            return Ok((!self.run_directory.remove_if_abandoned()?).then_some(FIRST_PAUSE));
        };
        if self.lock.is_none() {
            leftovers::kill(&self.run_directory)?;
            self.lock = self.run_directory.create_and_lock()?;
        }
        let Some(lock) = &self.lock else { return Ok(Some(FIRST_PAUSE)) };
        let lock = lock.try_clone().map_err(failed_to("lock", self.run_directory.path()))?;
        if spec != self.spec {
            self.stop()?;
            self.spec = spec;
        }
        match SpecFile::daemon(&self.spec, &self.shared.directory.boot_id()?) {
            Ok(daemon) => self.keep_running(&daemon, lock).map(Some),
            Err(reason) => {
                self.stop()?;
                self.run_directory.report(&self.spec, Err(&reason)).map(|()| Some(LONGEST_PAUSE))
            }
        }
    }

    fn keep_running(&mut self, daemon: &DaemonSpec, lock: File) -> Result<Duration, Error> {
        let outcome = match &mut self.state {
            State::Waiting { until } if *until > Instant::now() => return Ok(*until - Instant::now()),
            State::Waiting { .. } => self.start(daemon, lock).map(|running| {
                tracing::info!("the MPS daemon is ready");
                self.state = State::Running(running);
            }),
            State::Running(running) => {
                if running.age() >= STABLE_AFTER {
                    self.backoff = restart_backoff();
                }
                running.check()
            }
        };
        let Err(reason) = outcome else {
            // Check the report on every pass, so that a failed write is retried.
            if self.run_directory.outcome_of(&self.spec)? != Some(Ok(())) {
                self.run_directory.report(&self.spec, Ok(()))?;
            }
            return Ok(self.shared.options.probe_every);
        };
        let pause = self.backoff.next().unwrap_or(LONGEST_PAUSE);
        tracing::warn!(reason, "the MPS daemon has failed; starting it again in {pause:?}");
        self.state = State::Waiting { until: Instant::now() + pause };
        self.run_directory.report(&self.spec, Err(&reason))?;
        leftovers::kill(&self.run_directory).map(|()| pause)
    }

    fn start(&self, daemon: &DaemonSpec, lock: File) -> Result<Running, String> {
        let options = &self.shared.options;
        let prepare = || {
            leftovers::kill(&self.run_directory)?;
            if options.privileged {
                daemon.nodes.iter().try_for_each(|node| nodes::make(&options.dev, node))?;
            }
            self.run_directory.prepare(daemon.shm_mib.get(), options.privileged)
        };
        prepare().map_err(|error| error.to_string())?;
        let is_wanted =
            || self.shared.directory.spec(&self.id).map_or(true, |now| now.as_ref() == Some(&self.spec));
        Running::spawn(daemon, &self.run_directory, lock, options, self.waker.clone())?
            .set_up(daemon, is_wanted)
    }

    /// Quits the daemon, kills its remaining processes, and resets the backoff.
    fn stop(&mut self) -> Result<(), Error> {
        self.run_directory.remove_report()?;
        self.backoff = restart_backoff();
        let stopped = State::Waiting { until: Instant::now() };
        if let State::Running(running) = std::mem::replace(&mut self.state, stopped) {
            running.quit();
            tracing::info!("the MPS daemon has quit");
        }
        leftovers::kill(&self.run_directory)
    }
}

/// Doubles the pause after each failure, and never gives up.
fn restart_backoff() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(FIRST_PAUSE)
        .with_max_delay(LONGEST_PAUSE)
        .without_max_times()
        .build()
}
