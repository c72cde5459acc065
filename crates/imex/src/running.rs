//! One run of `nvidia-imex`.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use process::supervisor;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::PROGRAM;
use crate::config::Files;
use crate::control::{self, Target, ask_if_ready};
use crate::request::{Request, State};

/// The daemon ignores a SIGUSR1 that comes within 5 s of the last.
const SIGNAL_PAUSE: Duration = Duration::from_millis(5500);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_MISSED_PROBES: u32 = 2;
const START_LIMIT: Duration = Duration::from_secs(120);
/// How long the daemon has to tell its peers that it stops.
const STOP_LIMIT: Duration = Duration::from_secs(15);

pub struct Running {
    process: Child,
    pub request: Request,
    /// The daemon's last error, or else its last line.
    last_words: watch::Receiver<String>,
    certificates: Option<Vec<u8>>,
    started: Instant,
    next_probe: Instant,
    /// `None` until the daemon has been ready once.
    missed_probes: Option<u32>,
    next_signal: Instant,
    signals_due: u32,
    /// A shared lock that keeps the library volume from being removed.
    _volume: File,
}

impl Running {
    pub fn start(request: Request, files: &Files) -> io::Result<Self> {
        let volume = File::open(&request.daemon.volume)?;
        volume.lock_shared()?;
        let kernel = nvidia::Kernel::new("/proc", "/sys");
        // A container's `/dev` has only the nodes that the host had when the container started.
        request
            .daemon
            .device_nodes()
            .try_for_each(|node| node::make_device_node(Path::new("/dev"), &node, &kernel))?;
        files.write_config(&request.daemon)?;
        files.write_hosts(&request)?;
        let _ = fs::remove_file(files.socket());
        let certificates = files.tls.as_ref().map(crate::Tls::read);
        let mut command = control::command(&request.daemon.volume, PROGRAM);
        let mut process = command.arg("-c").arg(files.config()).stderr(Stdio::piped()).spawn()?;
        let (words, last_words) = watch::channel(String::new());
        if let Some(log) = process.stderr.take() {
            supervisor::spawn("the daemon's log", follow(log, words));
        }
        let now = Instant::now();
        Ok(Self {
            process,
            request,
            last_words,
            certificates,
            started: now,
            next_probe: now,
            missed_probes: None,
            next_signal: now,
            signals_due: 0,
            _volume: volume,
        })
    }

    /// Returns when the daemon has ended, with the cause.
    pub async fn end(&mut self) -> String {
        let status =
            self.process.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        let log_is_read = async { while self.last_words.changed().await.is_ok() {} };
        let _ = timeout(Duration::from_millis(100), log_is_read).await;
        format!("nvidia-imex has ended ({status}): {}", *self.last_words.borrow())
    }

    /// Tells the daemon of new peers and certificates, without a restart.
    pub fn update(&mut self, request: Request, files: &Files) -> io::Result<()> {
        let certificates = files.tls.as_ref().map(crate::Tls::read);
        if (&request.peers, &certificates) != (&self.request.peers, &self.certificates) {
            files.write_hosts(&request)?;
            // The second signal reaches a peer that was not yet listening at the first.
            (self.request, self.certificates, self.signals_due) = (request, certificates, 2);
        }
        // Until the daemon has set itself up, the signal would kill it.
        if self.signals_due > 0 && Instant::now() >= self.next_signal && files.socket().exists() {
            self.signal(Signal::USR1);
            (self.signals_due, self.next_signal) = (self.signals_due - 1, Instant::now() + SIGNAL_PAUSE);
        }
        Ok(())
    }

    /// The daemon's state. It asks the daemon if a probe is due.
    pub async fn probe(&mut self, files: &Files) -> State {
        if Instant::now() >= self.next_probe {
            let answer =
                ask_if_ready(&self.request.daemon.volume, Target::ConfiguredBy(&files.config())).await;
            self.missed_probes =
                if answer.is_ok() { Some(0) } else { self.missed_probes.map(|missed| missed + 1) };
            let while_starting = (self.started.elapsed() / 4).min(PROBE_INTERVAL);
            self.next_probe = Instant::now() + self.missed_probes.map_or(while_starting, |_| PROBE_INTERVAL);
        }
        match self.missed_probes {
            None if self.started.elapsed() < START_LIMIT => State::Starting,
            Some(missed) if missed < MAX_MISSED_PROBES => State::Ready,
            _ => State::Unresponsive,
        }
    }

    pub async fn stop(mut self) {
        self.signal(Signal::TERM);
        if timeout(STOP_LIMIT, self.process.wait()).await.is_err() {
            tracing::warn!("nvidia-imex has not stopped within {STOP_LIMIT:?}, so it is killed");
            let _ = timeout(STOP_LIMIT / 3, self.process.kill()).await;
        }
    }

    fn signal(&self, signal: Signal) {
        let pid = self.process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let _ = pid.map(|pid| kill_process(pid, signal));
    }
}

/// Copies the daemon's log to this process's.
async fn follow(log: ChildStderr, last_words: watch::Sender<String>) {
    let (mut lines, mut has_error) = (BufReader::new(log).split(b'\n'), false);
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        eprintln!("{line}");
        let is_error = line.contains("[ERROR]");
        if is_error || !has_error {
            // Without its time and thread, a repeated failure has the same text, and so is reported once.
            let message = line.split_inclusive("] ").skip_while(|part| part.starts_with('['));
            last_words.send_replace(format!("{:.200}", String::from_iter(message).trim()));
        }
        has_error |= is_error;
    }
}
