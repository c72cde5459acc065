//! One worker, from its start to its death.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::protocol::{Numbered, Request, SystemFacts, Which};
use super::{Access, Deadlines, Nvml, NvmlError};

const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// How long half an answer can keep the deadline from being checked.
const STALL: Duration = Duration::from_millis(200);

type Answer = Option<Result<Value, NvmlError>>;

/// An initialised NVML. Dropping it kills the worker, which closes every handle on the driver.
pub(crate) struct Session {
    nvml: Nvml,
    worker: Option<Child>,
    socket: BufReader<UnixStream>,
    /// What has arrived of the next answer.
    partial: Vec<u8>,
    next_id: u64,
    /// The GPUs that missed a deadline.
    silent: Vec<Which>,
    /// Released only after the worker is dead.
    turn: super::turns::Turn,
}

impl Session {
    pub(crate) fn start(
        nvml: &Nvml,
        library: &Path,
        access: Access<'_>,
    ) -> Result<(Self, SystemFacts), NvmlError> {
        let mut turn = nvml.wait_for_turn(access)?;
        let (ours, theirs) = UnixStream::pair().map_err(worker_failed)?;
        ours.set_read_timeout(Some(STALL)).map_err(worker_failed)?;
        ours.set_write_timeout(Some(nvml.deadlines.query)).map_err(worker_failed)?;
        // Whatever the library prints must not get into this program's output.
        let output = turn.gpu.take().map_or(io::stderr().into(), Stdio::from);
        let worker = nvml.command(library)?.stdin(OwnedFd::from(theirs)).stdout(output).spawn();
        let worker = Some(worker.map_err(worker_failed)?);
        let socket = BufReader::new(ours);
        let mut session = Self {
            nvml: nvml.clone(),
            worker,
            socket,
            partial: Vec::new(),
            next_id: 0,
            silent: Vec::new(),
            turn,
        };
        let only = nvml.only.as_ref().map(|only| only.iter().map(ToString::to_string).collect());
        let facts = session.ask(Request::Start { library: library.into(), only })?;
        Ok((session, facts))
    }

    pub(crate) fn deadlines(&self) -> Deadlines {
        self.nvml.deadlines
    }

    /// Runs queries side by side, and returns their answers in the same order.
    pub(crate) fn query_all<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
    ) -> Vec<Result<T, NvmlError>> {
        self.ask_all(requests, self.nvml.deadlines.query)
    }

    /// Runs queries one after the other, which costs far less. But a hang is then nobody's, and leaves no answer.
    pub(crate) fn ask_in_turn<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
        limit: Duration,
    ) -> Option<Vec<Result<T, NvmlError>>> {
        if requests.iter().filter_map(Request::subject).any(|gpu| self.is_stuck_on(&gpu)) {
            return None;
        }
        let answers: Vec<Result<T, String>> =
            self.ask_all(vec![Request::InTurn(requests)], limit).remove(0).ok()?;
        Some(answers.into_iter().map(|answer| answer.map_err(NvmlError::Refused)).collect())
    }

    fn is_stuck_on(&self, gpu: &Which) -> bool {
        self.silent.contains(gpu) || self.nvml.is_stuck_on(gpu)
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T, NvmlError> {
        let Deadlines { slow, query } = self.nvml.deadlines;
        let limit = match request {
            Request::Start { .. }
            | Request::SetMode { .. }
            | Request::Change { .. }
            | Request::ComputeMode { set: Some(_), .. } => slow,
            Request::Xids { wait } => wait + query,
            _ => query,
        };
        self.ask_all(vec![request], limit).remove(0)
    }

    /// A GPU that has a call stuck already is not asked, so that threads and workers don't pile up on it.
    pub(crate) fn ask_all<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
        limit: Duration,
    ) -> Vec<Result<T, NvmlError>> {
        let subjects: Vec<_> = requests.iter().map(Request::subject).collect();
        let mut answers: Vec<Answer> = subjects
            .iter()
            .map(|gpu| gpu.as_ref().filter(|gpu| self.is_stuck_on(gpu)).map(|_| Err(NvmlError::Hung(limit))))
            .collect();
        let unanswered = match self.exchange(requests, &mut answers, Instant::now() + limit) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => NvmlError::MadeWay,
            Err(error) if !is_timeout(&error) => worker_failed(error),
            _ => NvmlError::Hung(limit),
        };
        if let NvmlError::Hung(_) = unanswered {
            let silent = subjects.into_iter().zip(&answers).filter(|(_, answer)| answer.is_none());
            self.silent.extend(silent.filter_map(|(gpu, _)| gpu));
        }
        let decode = |answer: Answer| {
            serde_json::from_value(answer.ok_or_else(|| unanswered.clone())??).map_err(worker_failed)
        };
        answers.into_iter().map(decode).collect()
    }

    fn exchange(
        &mut self,
        requests: Vec<Request>,
        answers: &mut [Answer],
        deadline: Instant,
    ) -> io::Result<()> {
        let first_id = self.next_id;
        self.next_id += requests.len() as u64;
        let mut lines = String::new();
        for ((id, body), _) in
            (first_id..).zip(requests).zip(&*answers).filter(|(_, answer)| answer.is_none())
        {
            lines += &(serde_json::to_string(&Numbered { id, body })? + "\n");
        }
        self.socket.get_mut().write_all(lines.as_bytes())?;
        while answers.iter().any(Option::is_none) {
            if self.socket.buffer().is_empty() {
                self.turn.await_answer(self.socket.get_ref().as_fd(), deadline)?;
            }
            match (&mut self.socket).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut self.partial) {
                Err(error) if is_timeout(&error) => continue,
                other => other?,
            };
            if !self.partial.ends_with(b"\n") {
                return Err(io::Error::other("it ended without an answer"));
            }
            let Numbered::<Result<Value, String>> { id, body } =
                serde_json::from_slice(&std::mem::take(&mut self.partial))?;
            // A lower ID is a late answer to a call that was given up.
            if let Some(slot) =
                id.checked_sub(first_id).and_then(|at| answers.get_mut(usize::try_from(at).ok()?))
            {
                *slot = Some(body.map_err(NvmlError::Refused));
            }
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.nvml.dismiss(worker, std::mem::take(&mut self.silent));
        }
    }
}

fn worker_failed(error: impl ToString) -> NvmlError {
    NvmlError::Worker(error.to_string())
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}
