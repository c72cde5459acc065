//! Keeps one ID's daemon as its wish says.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::running::Running;
use super::shared::Shared;
use super::{leftovers, nodes};
use crate::DaemonSpec;
use crate::daemon_spec::Wish;
use crate::error::Error;
use crate::files::failed_to;
use crate::place::Place;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A daemon that has run this long is not in a loop of crashes.
const SETTLED: Duration = Duration::from_secs(60);

pub(super) struct Keeper {
    shared: Arc<Shared>,
    id: String,
    place: Place,
    waker: SyncSender<()>,
    /// The place's. The daemon's processes inherit it.
    lock: Option<File>,
    /// The text that `state` is about.
    spec: String,
    state: State,
    /// The pauses between failed starts.
    backoff: ExponentialBackoff,
}

enum State {
    Waiting { until: Instant },
    Running(Running),
}

impl Keeper {
    pub(super) fn new(shared: Arc<Shared>, id: &str, waker: SyncSender<()>) -> Result<Self, Error> {
        Ok(Self {
            place: shared.directory.place(id)?,
            shared,
            id: id.into(),
            waker,
            lock: None,
            spec: String::new(),
            state: State::Waiting { until: Instant::now() },
            backoff: restart_backoff(),
        })
    }

    /// Returns when the wish is withdrawn and nothing is left of it.
    pub(super) fn run(mut self, wakes: &Receiver<()>) {
        let _span = tracing::info_span!("mps", id = self.id).entered();
        loop {
            let rest = match self.step() {
                Ok(Some(rest)) => rest,
                Ok(None) if self.shared.retire(&self.id) => return,
                Ok(None) => continue,
                // Trouble with files is no reason to end the clients' work.
                Err(error) => {
                    tracing::warn!(%error, "cannot follow the wish");
                    Duration::from_secs(1)
                }
            };
            let _ = wakes.recv_timeout(rest);
        }
    }

    /// Does what is due, and returns how long nothing will be. `None` once the place is gone.
    fn step(&mut self) -> Result<Option<Duration>, Error> {
        let Some(spec) = self.shared.directory.spec(&self.id)? else {
            self.stop()?;
            // With this copy closed, the lock tells whether any process is still on its way out.
            self.lock = None;
            return Ok((!self.place.remove_if_abandoned()?).then_some(FIRST_PAUSE));
        };
        if self.lock.is_none() {
            leftovers::kill(&self.place)?;
            self.lock = self.place.occupy()?;
        }
        let Some(lock) = &self.lock else { return Ok(Some(FIRST_PAUSE)) };
        let lock = lock.try_clone().map_err(failed_to("lock", self.place.path()))?;
        if spec != self.spec {
            self.stop()?;
            self.spec = spec;
        }
        match Wish::daemon(&self.spec, &self.shared.directory.boot_id()?) {
            Ok(daemon) => self.keep(&daemon, lock).map(Some),
            Err(reason) => {
                self.stop()?;
                self.place.report(&self.spec, Err(&reason)).map(|()| Some(LONGEST_PAUSE))
            }
        }
    }

    fn keep(&mut self, daemon: &DaemonSpec, lock: File) -> Result<Duration, Error> {
        let outcome = match &mut self.state {
            State::Waiting { until } if *until > Instant::now() => return Ok(*until - Instant::now()),
            State::Waiting { .. } => self.start(daemon, lock).map(|running| {
                tracing::info!("the MPS daemon is ready");
                self.state = State::Running(running);
            }),
            State::Running(running) => {
                if running.age() >= SETTLED {
                    self.backoff = restart_backoff();
                }
                running.check()
            }
        };
        let Err(reason) = outcome else {
            // Each time, so that a report that could not be written is not lost.
            if self.place.outcome_of(&self.spec)? != Some(Ok(())) {
                self.place.report(&self.spec, Ok(()))?;
            }
            return Ok(self.shared.options.probe_every);
        };
        let pause = self.backoff.next().unwrap_or(LONGEST_PAUSE);
        tracing::warn!(reason, "the MPS daemon has failed; starting it again in {pause:?}");
        self.state = State::Waiting { until: Instant::now() + pause };
        self.place.report(&self.spec, Err(&reason))?;
        leftovers::kill(&self.place).map(|()| pause)
    }

    fn start(&self, daemon: &DaemonSpec, lock: File) -> Result<Running, String> {
        let options = &self.shared.options;
        let prepare = || {
            leftovers::kill(&self.place)?;
            if options.privileged {
                daemon.nodes.iter().try_for_each(|node| nodes::make(&options.dev, node))?;
            }
            self.place.furnish(daemon.shm_mib.get(), options.privileged)
        };
        prepare().map_err(|error| error.to_string())?;
        let is_wanted =
            || self.shared.directory.spec(&self.id).map_or(true, |now| now.as_ref() == Some(&self.spec));
        Running::spawn(daemon, &self.place, lock, options, self.waker.clone())?.set_up(daemon, is_wanted)
    }

    /// Quits the daemon, kills what is left, and forgets its failures.
    fn stop(&mut self) -> Result<(), Error> {
        self.place.retract_report()?;
        self.backoff = restart_backoff();
        let stopped = State::Waiting { until: Instant::now() };
        if let State::Running(running) = std::mem::replace(&mut self.state, stopped) {
            running.quit();
            tracing::info!("the MPS daemon has quit");
        }
        leftovers::kill(&self.place)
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
