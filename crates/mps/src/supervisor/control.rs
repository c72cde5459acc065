//! Sends commands to a daemon. Its protocol is private, so each command runs `nvidia-cuda-mps-control` as a
//! client.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::DaemonSpec;

const MAX_ANSWER_BYTES: u64 = 1024;
const GET_PERCENTAGE: &str = "get_default_active_thread_percentage";

pub(super) struct Control {
    volume: PathBuf,
    pipe: PathBuf,
    limit: Duration,
}

impl Control {
    pub(super) fn new(volume: &Path, pipe: PathBuf, limit: Duration) -> Self {
        Self { volume: volume.into(), pipe, limit }
    }

    /// A command for `nvidia-cuda-mps-control`, which is both the daemon and its client. It finds the MPS
    /// server on the `PATH`.
    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(self.volume.join("bin/nvidia-cuda-mps-control"));
        command
            .env_clear()
            .env("PATH", self.volume.join("bin"))
            .env("LD_LIBRARY_PATH", self.volume.join("lib64"));
        command.env("CUDA_MPS_PIPE_DIRECTORY", &self.pipe);
        command
    }

    pub(super) fn ping(&self) -> Result<(), String> {
        self.ask(GET_PERCENTAGE).map(drop)
    }

    /// The daemon silently ignores a bad value, so each limit is read back.
    pub(super) fn set_limits(&self, daemon: &DaemonSpec) -> Result<(), String> {
        if let Some(percentage) = daemon.thread_percentage {
            let set = format!("set_default_active_thread_percentage {percentage}");
            self.set(&set, GET_PERCENTAGE, |shown| shown.parse() == Ok(f32::from(percentage)))?;
        }
        // Name devices by ordinal. Given a UUID, drivers 535 and 550 clear the limit of device 0 instead.
        for (ordinal, device) in daemon.devices.iter().enumerate() {
            let Some(mib) = device.memory_limit_mib else { continue };
            let set = format!("set_default_device_pinned_mem_limit {ordinal} {mib}M");
            let get = format!("get_default_device_pinned_mem_limit {ordinal}");
            self.set(&set, &get, |shown| shows_limit(shown, mib.get()))?;
        }
        Ok(())
    }

    pub(super) fn ask(&self, line: &str) -> Result<String, String> {
        self.run(line).map_err(|cause| format!("the MPS command `{line}` failed: {cause}"))
    }

    fn set(&self, set: &str, get: &str, is_right: impl Fn(&str) -> bool) -> Result<(), String> {
        self.ask(set)?;
        let shown = self.ask(get)?;
        is_right(&shown).then_some(()).ok_or_else(|| format!("after `{set}`, the MPS daemon shows {shown:?}"))
    }

    fn run(&self, line: &str) -> io::Result<String> {
        let (mut socket, theirs) = UnixStream::pair()?;
        writeln!(socket, "{line}")?;
        socket.shutdown(std::net::Shutdown::Write)?;
        let theirs = OwnedFd::from(theirs);
        let mut front_end =
            self.command().stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs).spawn()?;
        let start = Instant::now();
        let status = loop {
            match front_end.try_wait()? {
                Some(status) => break status,
                None if start.elapsed() < self.limit => std::thread::sleep(Duration::from_millis(3)),
                None => {
                    front_end.kill().and_then(|()| front_end.wait())?;
                    return Err(io::Error::other(format!("no answer within {:?}", self.limit)));
                }
            }
        };
        // The client has exited, so its output is complete. Ignore the read error that follows if it never
        // read the command.
        let mut answer = Vec::new();
        socket.set_nonblocking(true)?;
        let _ = socket.take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
        let answer = String::from_utf8_lossy(&answer).trim().to_owned();
        if status.success() { Ok(answer) } else { Err(io::Error::other(format!("{answer} ({status})"))) }
    }
}

/// From 1 GiB up, the daemon prints a limit rounded down to whole GiB.
fn shows_limit(shown: &str, mib: u64) -> bool {
    match shown.strip_suffix('G') {
        Some(gib) => mib >= 1024 && gib.parse() == Ok(mib >> 10),
        None => shown.strip_suffix('M').is_some_and(|shown| shown.parse() == Ok(mib)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_limit_shows_exactly_or_in_whole_gibibytes(mib in 1..3000u64, other in "([1-9][0-9]{0,22})?[GMé]?") {
            let (exact, whole) = (format!("{mib}M"), format!("{}G", mib / 1024));
            prop_assert!(shows_limit(&exact, mib));
            prop_assert_eq!(shows_limit(&whole, mib), mib >= 1024);
            prop_assert_eq!(shows_limit(&other, mib), other == exact || other == whole);
        }
    }
}
