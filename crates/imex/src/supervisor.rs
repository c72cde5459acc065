//! `gpu-dra imex-daemon`: keeps the requested daemon running, and reports its state.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use model::LogOnce;
use process::Fatal;
use tokio::time::{Instant, sleep};

use crate::config::{Files, Tls};
use crate::directory::Directory;
use crate::request::{Report, Request, State};
use crate::running::Running;

const POLL: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const RESTARTS: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(POLL).with_max_delay(LONGEST_PAUSE).without_max_times();
/// A failure this long after the last start is not part of a crash loop.
const STABLE_AFTER: Duration = Duration::from_secs(60);

pub struct Settings {
    pub directory: Directory,
    /// The address at which the peers reach this daemon.
    pub address: IpAddr,
    pub pod_uid: String,
    pub tls: Option<Tls>,
}

struct Supervisor {
    directory: Directory,
    files: Files,
    running: Option<Running>,
    report: Report,
    written: Option<Report>,
    pauses: ExponentialBackoff,
    next_start: Instant,
}

pub fn supervise(Settings { directory, address, pod_uid, tls }: Settings) -> Result<(), Fatal> {
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %address, "starting");
    directory.create()?;
    let _locks = directory.become_supervisor()?;
    let files = Files { directory: directory.for_the_daemon(), address, tls };
    files
        .mount_hosts()
        .map_err(|cause| format!("cannot mount a private /etc/hosts, which needs root: {cause}"))?;
    process::run(async |stop| {
        let mut supervisor = Supervisor {
            directory,
            files,
            running: None,
            report: Report { pod: pod_uid, ..Default::default() },
            written: None,
            pauses: RESTARTS.build(),
            next_start: Instant::now(),
        };
        let outcome = stop.or_failure_of(supervisor.run()).await;
        let _ = supervisor.directory.report.remove();
        supervisor.stop().await;
        outcome
    })
}

impl Supervisor {
    async fn run(&mut self) -> Result<Infallible, Fatal> {
        let mut logged = LogOnce::default();
        loop {
            // The daemon keeps running after a file error, because stopping it would end the node's jobs.
            let errors =
                [self.follow_the_request().await, self.write_report()].into_iter().filter_map(Result::err);
            logged
                .new_messages(errors.map(|error| error.to_string()).collect())
                .for_each(|error| tracing::warn!("{error}"));
            tokio::select! {
                Some(cause) = async { Some(self.running.as_mut()?.end().await) } => self.fail(cause),
                () = sleep(if self.report.id.is_empty() { 4 * POLL } else { POLL }) => {}
            }
        }
    }

    async fn follow_the_request(&mut self) -> Result<(), Fatal> {
        let request = self.directory.request.read()?;
        let id = request.as_ref().map(|request| request.id.clone()).unwrap_or_default();
        if id != self.report.id {
            self.stop().await;
            (self.report.id, self.report.state, self.report.started) = (id, State::Starting, None);
            (self.pauses, self.next_start) = (RESTARTS.build(), Instant::now());
        }
        let Some(request) = request else { return Ok(()) };
        let Some(running) = &mut self.running else {
            self.start(request);
            return Ok(());
        };
        let state = running.probe(&self.files).await;
        if state == State::Ready && self.report.state != State::Ready {
            tracing::info!("nvidia-imex is ready");
            self.report.started = UNIX_EPOCH.elapsed().ok().and_then(|now| now.as_millis().try_into().ok());
        }
        // A failure stands during the next attempt, so that a crash loop changes the Node's annotation only once.
        if (state, self.report.state) != (State::Starting, State::Failed) {
            self.report.state = state;
        }
        Ok(running.update(request, &self.files)?)
    }

    fn start(&mut self, request: Request) {
        if Instant::now() < self.next_start {
            return;
        }
        tracing::info!(clique = request.daemon.clique, slot = request.daemon.slot, "starting nvidia-imex");
        match Running::start(request, &self.files) {
            Ok(running) => self.running = Some(running),
            Err(cause) => self.fail(format!("cannot start nvidia-imex: {cause}")),
        }
    }

    fn fail(&mut self, cause: String) {
        if self.next_start.elapsed() >= STABLE_AFTER {
            self.pauses = RESTARTS.build();
        }
        let pause = self.pauses.next().unwrap_or(LONGEST_PAUSE);
        tracing::warn!("{cause}; starting it again in {pause:?}");
        (self.running, self.next_start) = (None, Instant::now() + pause);
        (self.report.state, self.report.last_failure) = (State::Failed, cause);
        self.report.failures += 1;
    }

    async fn stop(&mut self) {
        if let Some(running) = self.running.take() {
            running.stop().await;
            tracing::info!("nvidia-imex has stopped");
        }
    }

    fn write_report(&mut self) -> Result<(), Fatal> {
        if self.written.as_ref() != Some(&self.report) || !self.directory.report.path().exists() {
            self.directory.report.write(&self.report)?;
            self.written = Some(self.report.clone());
        }
        Ok(())
    }
}
