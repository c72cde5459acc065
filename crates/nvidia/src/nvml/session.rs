//! One worker, from its start to its death.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::protocol::{Numbered, Request, SystemFacts};
use super::{Access, Nvml, NvmlError};

const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// An initialised NVML. Dropping it kills the worker, which closes every handle on the driver.
pub(crate) struct Session<'a> {
    nvml: &'a Nvml,
    worker: Option<Child>,
    socket: BufReader<UnixStream>,
    /// What has arrived of the next answer.
    partial: Vec<u8>,
    next_id: u64,
    /// Released only after the worker is dead.
    _turn: super::turns::Turn,
}

impl<'a> Session<'a> {
    pub(crate) fn start(
        nvml: &'a Nvml,
        library: &Path,
        access: Access<'_>,
    ) -> Result<(Self, SystemFacts), NvmlError> {
        let mut turn = nvml.wait_for_turn(access)?;
        let (ours, theirs) = UnixStream::pair().map_err(worker_failed)?;
        // Whatever the library prints must not get into this program's output.
        let output = turn.gpu.take().map_or(io::stderr().into(), Stdio::from);
        let worker = nvml.command(library)?.stdin(OwnedFd::from(theirs)).stdout(output).spawn();
        let worker = Some(worker.map_err(worker_failed)?);
        let mut session =
            Self { nvml, worker, socket: BufReader::new(ours), partial: Vec::new(), next_id: 0, _turn: turn };
        let facts = session.ask(Request::Start { library: library.into() })?;
        Ok((session, facts))
    }

    /// Runs queries side by side, and returns their answers in the same order.
    pub(crate) fn query_all<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
    ) -> Vec<Result<T, NvmlError>> {
        self.ask_all(requests, self.nvml.deadlines.query)
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T, NvmlError> {
        let limit = match request {
            Request::Start { .. } | Request::SetMode { .. } | Request::Change { .. } => {
                self.nvml.deadlines.slow
            }
            Request::Describe(_) | Request::Fabric { .. } | Request::IsBusy { .. } => {
                self.nvml.deadlines.query
            }
        };
        self.ask_all(vec![request], limit).remove(0)
    }

    fn ask_all<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
        limit: Duration,
    ) -> Vec<Result<T, NvmlError>> {
        let mut answers = vec![None; requests.len()];
        let unanswered = match self.exchange(requests, &mut answers, Instant::now() + limit) {
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                worker_failed(error)
            }
            _ => NvmlError::Hung(limit),
        };
        let decode = |answer: Option<Result<Value, String>>| {
            let value = answer.ok_or_else(|| unanswered.clone())?.map_err(NvmlError::Refused)?;
            serde_json::from_value(value).map_err(worker_failed)
        };
        answers.into_iter().map(decode).collect()
    }

    fn exchange(
        &mut self,
        requests: Vec<Request>,
        answers: &mut [Option<Result<Value, String>>],
        deadline: Instant,
    ) -> io::Result<()> {
        let remaining = || deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        let first_id = self.next_id;
        self.socket.get_ref().set_write_timeout(remaining())?;
        for body in requests {
            let line = serde_json::to_string(&Numbered { id: self.next_id, body })? + "\n";
            self.next_id += 1;
            self.socket.get_mut().write_all(line.as_bytes())?;
        }
        while answers.iter().any(Option::is_none) {
            self.socket.get_ref().set_read_timeout(Some(remaining().ok_or(ErrorKind::TimedOut)?))?;
            (&mut self.socket).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut self.partial)?;
            if !self.partial.ends_with(b"\n") {
                return Err(io::Error::other("it ended without an answer"));
            }
            let Numbered { id, body } = serde_json::from_slice(&std::mem::take(&mut self.partial))?;
            // A lower ID is a late answer to a call that was given up.
            if let Some(slot) =
                id.checked_sub(first_id).and_then(|at| answers.get_mut(usize::try_from(at).ok()?))
            {
                *slot = Some(body);
            }
        }
        Ok(())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.nvml.dismiss(worker);
        }
    }
}

fn worker_failed(error: impl ToString) -> NvmlError {
    NvmlError::Worker(error.to_string())
}
