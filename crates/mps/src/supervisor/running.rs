//! One run of a control daemon.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mount::MountPropagationFlags;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use rustix::thread::UnshareFlags;

use super::control::Control;
use super::options::Options;
use super::transcript::Transcript;
use super::{leftovers, threads};
use crate::DaemonSpec;
use crate::run_directory::RunDirectory;

/// A restart ends all clients' work, so one slow answer is not enough.
const MAX_MISSED_PROBES: u32 = 3;
/// How long to wait for a server, which has to initialize its GPUs.
const SERVER_START: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);

/// A running daemon. It is killed when this value is dropped, or when the thread that spawned it ends.
pub(super) struct Running {
    process: Child,
    control: Control,
    transcript: Transcript,
    options: Options,
    started: Instant,
    probed: Instant,
    missed_probes: u32,
    /// A shared lock that keeps the library volume from being removed.
    _volume: File,
}

impl Running {
    /// `waker` is told when the daemon ends.
    pub(super) fn spawn(
        daemon: &DaemonSpec,
        run_directory: &RunDirectory,
        lock: File,
        options: &Options,
        waker: SyncSender<()>,
    ) -> Result<Self, String> {
        let spawn = || -> io::Result<Self> {
            let volume = File::open(&daemon.volume)?;
            volume.lock_shared()?;
            let control = Control::new(&daemon.volume, run_directory.pipe(), options.answer_within);
            let uuids = Vec::from_iter(daemon.devices.iter().map(|device| device.uuid.as_str()));
            let (output, theirs) = io::pipe()?;
            let transcript = Transcript::follow(output)?;
            let mut command = control.command();
            command.arg("-f").args(daemon.multi_user.then_some("-M"));
            command
                .env("CUDA_VISIBLE_DEVICES", uuids.join(","))
                .env("CUDA_MPS_LOG_DIRECTORY", run_directory.log());
            command
                .env(leftovers::OWNER_VARIABLE, run_directory.path())
                .stdin(lock)
                .stdout(theirs.try_clone()?)
                .stderr(theirs);
            let shm = CString::new(run_directory.shm().as_os_str().as_bytes())?;
            confine(&mut command, options.privileged.then_some(shm));

            let (process, started) = (command.spawn()?, Instant::now());
            let pid = Pid::from_child(&process);
            let options = options.clone();
            let running = Self {
                process,
                control,
                transcript,
                options,
                started,
                probed: started,
                missed_probes: 0,
                _volume: volume,
            };
            threads::spawn(move || {
                let ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                while matches!(rustix::process::waitid(WaitId::Pid(pid), ended), Err(Errno::INTR)) {}
                let _ = waker.try_send(());
            })?;
            Ok(running)
        };
        spawn().map_err(|cause| {
            format!(
                "cannot run nvidia-cuda-mps-control from {}: {cause}; the node needs the driver's MPS programs",
                daemon.volume.display()
            )
        })
    }

    /// Sets the limits and then starts a server, since only a server notices a device that can't be used.
    pub(super) fn set_up(
        mut self,
        daemon: &DaemonSpec,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Self, String> {
        let outcome = self.await_answer().and_then(|()| self.control.set_limits(daemon));
        match outcome.and_then(|()| self.start_server(is_wanted)) {
            Ok(()) => Ok(self),
            Err(reason) => {
                let reason = self.fail(&reason);
                // A driver without `-M` runs the program as a client instead, which finds no daemon.
                let lacks_option = daemon.multi_user && reason.contains("Cannot find MPS control daemon");
                Err(if lacks_option {
                    format!("this driver has no multi-user MPS; upgrade it, or do without. {reason}")
                } else {
                    reason
                })
            }
        }
    }

    pub(super) fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// Fails if the daemon has ended, or has stopped answering.
    pub(super) fn check(&mut self) -> Result<(), String> {
        self.is_alive().and_then(|()| self.probe()).map_err(|reason| self.fail(&reason))
    }

    pub(super) fn quit(self) {
        if let Err(reason) = self.control.ask("quit -t 3") {
            tracing::debug!(reason, "the MPS daemon did not quit cleanly");
        }
    }

    fn probe(&mut self) -> Result<(), String> {
        if self.probed.elapsed() < self.options.probe_every {
            return Ok(());
        }
        let answer = self.control.ping();
        self.probed = Instant::now();
        self.missed_probes = if answer.is_ok() { 0 } else { self.missed_probes + 1 };
        if self.missed_probes < MAX_MISSED_PROBES { Ok(()) } else { answer }
    }

    fn is_alive(&mut self) -> Result<(), String> {
        match self.process.try_wait() {
            Ok(Some(status)) => Err(format!("nvidia-cuda-mps-control ended ({status})")),
            _ => Ok(()),
        }
    }

    fn await_answer(&mut self) -> Result<(), String> {
        loop {
            std::thread::sleep(POLL);
            self.is_alive()?;
            let answer = self.control.ping();
            if answer.is_ok() || self.age() >= self.options.answer_within {
                return answer;
            }
        }
    }

    /// A server that keeps running counts as started even without its "Ready" line, because the log's wording
    /// may change.
    fn start_server(&mut self, is_wanted: impl Fn() -> bool) -> Result<(), String> {
        self.control.ask(&format!("start_server -uid {}", rustix::process::geteuid().as_raw()))?;
        let start = Instant::now();
        for pause in (0..).map(|step| POLL * step.min(25)) {
            std::thread::sleep(pause);
            if self.control.ask("get_server_list")?.is_empty() {
                return Err("nvidia-cuda-mps-server did not start".into());
            } else if self.transcript.has_ready_server() || start.elapsed() >= SERVER_START {
                break;
            } else if !is_wanted() {
                return Err("the MPS daemon's spec changed during the start".into());
            }
        }
        Ok(())
    }

    /// Kills the daemon, and appends its last output to `reason`.
    fn fail(&mut self, reason: &str) -> String {
        // The server's last output may still be passing through the daemon.
        std::thread::sleep(5 * POLL);
        let _ = self.process.kill();
        match self.transcript.last_lines() {
            lines if lines.is_empty() => reason.into(),
            lines => format!("{reason}: {lines}"),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // The control daemon opens no GPU, so it can't be stuck on one.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Makes the process die with this thread. With `shm`, also gives it a mount namespace in which `shm` is
/// `/dev/shm`.
#[allow(unsafe_code)]
fn confine(command: &mut Command, shm: Option<CString>) {
    let supervisor = rustix::process::getpid();
    let in_child = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if rustix::process::getppid() != Some(supervisor) {
            return Err(Errno::SRCH.into());
        }
        if let Some(shm) = &shm {
            // SAFETY: the child has one thread, and its table of files is not unshared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
            rustix::mount::mount_change(
                c"/",
                MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
            )?;
            rustix::mount::mount_bind(shm.as_c_str(), c"/dev/shm")?;
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}
