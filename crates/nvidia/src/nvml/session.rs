//! The connection to one worker: requests, answers and deadlines.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::client::{Deadlines, Nvml};
use super::lock::{Access, NvmlGuard};
use super::protocol::{GpuId, ModeChange, Numbered, Request, SystemFacts};
use crate::types::{Gpu, NvmlError, PciAddress};

const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// How long a partly written answer can delay the deadline check.
const READ_TIMEOUT: Duration = Duration::from_millis(200);

/// How often an extended deadline is checked again. See [`Session::is_overdue`].
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The worker's answer, and when it arrived.
type Answer = (Result<Value, String>, Instant);

/// A request that has been sent. [`Session::take`] returns its answer.
pub(crate) struct PendingRequest {
    id: u64,
    request: Request,
    asked_at: Instant,
}

/// An initialised NVML. Dropping it kills the worker, which closes every handle on the driver.
pub(crate) struct Session {
    nvml: Nvml,
    worker: Option<Child>,
    socket: BufReader<UnixStream>,
    /// What has arrived of the next answer.
    partial: Vec<u8>,
    next_id: u64,
    /// The requests that a caller still waits for, each with its answer once that has arrived.
    open: BTreeMap<u64, Option<Answer>>,
    /// The GPU of each unanswered request, including abandoned requests.
    unanswered: BTreeMap<u64, GpuId>,
    /// When a change to a GPU was last seen to be under way.
    change_seen_at: Option<Instant>,
    was_preempted: bool,
    /// The GPUs that missed a deadline.
    timed_out: Vec<GpuId>,
    /// Released after the worker is killed.
    guard: NvmlGuard,
}

impl Session {
    pub(crate) fn start(
        nvml: &Nvml,
        library: &Path,
        access: Access<'_>,
    ) -> Result<(Self, SystemFacts), NvmlError> {
        let nvml = &nvml.narrowed_for(access);
        let mut guard = nvml.lock(access)?;
        let (ours, theirs) = UnixStream::pair().map_err(worker_failed)?;
        ours.set_read_timeout(Some(READ_TIMEOUT)).map_err(worker_failed)?;
        ours.set_write_timeout(Some(nvml.deadlines.query)).map_err(worker_failed)?;
        // Whatever the library prints must not get into this program's output.
        let output = guard.gpu.take().map_or(io::stderr().into(), Stdio::from);
        let worker = nvml.command(library)?.stdin(OwnedFd::from(theirs)).stdout(output).spawn();
        let worker = Some(worker.map_err(worker_failed)?);
        let socket = BufReader::new(ours);
        let mut session = Self {
            nvml: nvml.clone(),
            worker,
            socket,
            partial: Vec::new(),
            next_id: 0,
            open: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            change_seen_at: None,
            was_preempted: false,
            timed_out: Vec::new(),
            guard,
        };
        let only = nvml.only.as_ref().map(|only| only.iter().map(ToString::to_string).collect());
        let facts = session.ask(Request::Start { library: library.into(), only })?;
        Ok((session, facts))
    }

    /// Starts a worker that opens only this GPU, if its address is known. Also returns the GPU's index in the worker.
    pub(crate) fn start_on(
        nvml: &Nvml,
        library: &Path,
        gpu: &Gpu,
        access: Access<'_>,
    ) -> Result<(Self, u32), NvmlError> {
        let (nvml, index) =
            gpu.pci_address.map_or((nvml.clone(), gpu.index), |address| (nvml.only_for(vec![address]), 0));
        Ok((Self::start(&nvml, library, access)?.0, index))
    }

    /// Runs one query, with the query deadline.
    pub(crate) fn query<T: DeserializeOwned>(&mut self, request: Request) -> Result<T, NvmlError> {
        self.query_all(vec![request]).remove(0)
    }

    pub(crate) fn deadlines(&self) -> Deadlines {
        self.nvml.deadlines
    }

    /// Whether a MIG mode change has interrupted a request.
    pub(crate) fn was_preempted(&self) -> bool {
        self.was_preempted
    }

    /// Lets a preempted monitor collect its last answers.
    pub(crate) fn disable_preemption(&mut self) {
        self.guard.disable_preemption();
    }

    /// Whether another worker is changing this GPU's MIG mode, or is waiting to.
    pub(crate) fn is_mode_changing(&self, gpu: PciAddress) -> bool {
        self.guard.is_mode_changing(gpu)
    }

    /// Asks for a change of the MIG mode in this worker. Returns `None` if this worker has several GPUs open. After an error,
    /// the session must be dropped.
    pub(crate) fn ask_for_mode_change(
        &mut self,
        request: Request,
        timeout: Duration,
    ) -> Result<Option<ModeChange>, NvmlError> {
        if !self.guard.begin_mode_change(timeout)? {
            return Ok(None);
        }
        let outcome = self.ask(request)?;
        self.guard.end_mode_change().map(|()| Some(outcome))
    }

    /// Runs queries concurrently, and returns their answers in the same order.
    pub(crate) fn query_all<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
    ) -> Vec<Result<T, NvmlError>> {
        self.ask_all(requests, self.nvml.deadlines.query)
    }

    /// Runs queries in sequence on one thread, which is far cheaper than [`Self::query_all`]. Returns `None`
    /// after a hang, which can't be attributed to one GPU.
    pub(crate) fn ask_batch<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
        limit: Duration,
    ) -> Option<Vec<Result<T, NvmlError>>> {
        if requests.iter().filter_map(Request::gpu).any(|gpu| self.is_stuck_on(&gpu)) {
            return None;
        }
        let answers: Vec<Result<T, String>> = self.try_ask(Request::Batch(requests), limit)?.ok()?;
        Some(answers.into_iter().map(|answer| answer.map_err(NvmlError::Refused)).collect())
    }

    /// Returns `None` after `limit`, without marking the GPU as stuck.
    pub(crate) fn try_ask<T: DeserializeOwned>(
        &mut self,
        request: Request,
        limit: Duration,
    ) -> Option<Result<T, NvmlError>> {
        let sent = self.send(vec![request]).ok()?.pop()?;
        let answer = self.wait(&[&sent], limit).ok().and_then(|()| self.take(&sent));
        self.open.remove(&sent.id);
        answer
    }

    pub(crate) fn is_stuck_on(&self, gpu: &GpuId) -> bool {
        self.timed_out.contains(gpu) || self.nvml.is_stuck_on(gpu)
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T, NvmlError> {
        let Deadlines { slow, query } = self.nvml.deadlines;
        let limit = match request {
            Request::Start { .. }
            | Request::SetMode { .. }
            | Request::Change { .. }
            | Request::ComputeMode { set: Some(_), .. } => slow,
            _ => query,
        };
        self.ask_all(vec![request], limit).remove(0)
    }

    /// Skips each GPU that already has a stuck call, so that threads and workers don't pile up on it.
    fn ask_all<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
        limit: Duration,
    ) -> Vec<Result<T, NvmlError>> {
        let is_stuck = |request: &Request| request.gpu().is_some_and(|gpu| self.is_stuck_on(&gpu));
        let stuck = Vec::from_iter(requests.iter().map(is_stuck));
        let asked =
            requests.into_iter().zip(&stuck).filter(|(_, is_stuck)| !**is_stuck).map(|(request, _)| request);
        let in_flight = match self.send(asked.collect()) {
            Ok(in_flight) => in_flight,
            Err(error) => return stuck.iter().map(|_| Err(error.clone())).collect(),
        };
        let all = Vec::from_iter(&in_flight);
        let mut outcome = self.wait(&all, limit);
        while outcome.is_ok()
            && all.iter().any(|sent| !self.is_answered(sent))
            && !self.is_overdue(all[0], limit)
        {
            outcome = self.wait(&all, POLL_INTERVAL);
        }
        let unanswered = outcome.err().unwrap_or(NvmlError::Hung(limit));
        let mut answers = in_flight.iter().map(|sent| {
            self.take(sent).unwrap_or_else(|| {
                self.open.remove(&sent.id);
                Err(self.give_up(sent, unanswered.clone()))
            })
        });
        let answer = |is_stuck: &bool| {
            (!is_stuck).then(|| answers.next()).flatten().unwrap_or(Err(NvmlError::Hung(limit)))
        };
        stuck.iter().map(answer).collect()
    }

    /// Sends requests without waiting for their answers.
    pub(crate) fn send(&mut self, requests: Vec<Request>) -> Result<Vec<PendingRequest>, NvmlError> {
        let (mut in_flight, mut lines) = (Vec::new(), String::new());
        for request in requests {
            let id = self.next_id;
            self.next_id += 1;
            lines +=
                &(serde_json::to_string(&Numbered { id, body: &request }).map_err(worker_failed)? + "\n");
            self.open.insert(id, None);
            self.unanswered.extend(request.gpu().map(|gpu| (id, gpu)));
            in_flight.push(PendingRequest { id, request, asked_at: Instant::now() });
        }
        self.socket.get_mut().write_all(lines.as_bytes()).map_err(worker_failed).map(|()| in_flight)
    }

    /// Returns when all requests are answered, or when `limit` passes without an answer. Each answer restarts
    /// the limit, because NVML wakes GPUs one at a time.
    pub(crate) fn wait(&mut self, in_flight: &[&PendingRequest], limit: Duration) -> Result<(), NvmlError> {
        let mut deadline = Instant::now() + limit;
        while in_flight.iter().any(|sent| !self.is_answered(sent)) {
            match self.receive(deadline) {
                Ok(id) if in_flight.iter().any(|sent| sent.id == id) => deadline = Instant::now() + limit,
                Ok(_) => {}
                Err(error) if is_timeout(&error) => break,
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                    self.was_preempted = true;
                    return Err(NvmlError::Preempted);
                }
                Err(error) => return Err(worker_failed(error)),
            }
        }
        Ok(())
    }

    /// Removes and returns the answer, if it has arrived.
    pub(crate) fn take<T: DeserializeOwned>(
        &mut self,
        sent: &PendingRequest,
    ) -> Option<Result<T, NvmlError>> {
        let (answer, at) = self.is_answered(sent).then(|| self.open.remove(&sent.id))???;
        let answer = answer.map_err(NvmlError::Refused);
        self.nvml
            .transcript
            .iter()
            .for_each(|transcript| transcript.add(&sent.request, &answer, at - sent.asked_at));
        Some(answer.and_then(|value| serde_json::from_value(value).map_err(worker_failed)))
    }

    /// Whether a request has missed its deadline. The driver may block all calls while a GPU is changed, so
    /// `limit` counts from the end of the change, up to the `slow` deadline.
    pub(crate) fn is_overdue(&mut self, sent: &PendingRequest, limit: Duration) -> bool {
        if self.guard.is_any_gpu_changing() {
            self.change_seen_at = Some(Instant::now());
        }
        let waited = sent.asked_at.elapsed();
        waited >= limit
            && (waited >= self.nvml.deadlines.slow
                || self.change_seen_at.is_none_or(|at| at.elapsed() >= limit))
    }

    /// Records that a request got no answer. A timeout marks its GPU as stuck.
    pub(crate) fn give_up(&mut self, sent: &PendingRequest, cause: NvmlError) -> NvmlError {
        let gpu = sent.request.gpu().filter(|gpu| !self.timed_out.contains(gpu));
        self.timed_out.extend(gpu.filter(|_| matches!(cause, NvmlError::Hung(_))));
        let time = sent.asked_at.elapsed();
        self.nvml
            .transcript
            .iter()
            .for_each(|transcript| transcript.add(&sent.request, &Err(cause.clone()), time));
        cause
    }

    fn is_answered(&self, sent: &PendingRequest) -> bool {
        self.open.get(&sent.id).is_some_and(Option::is_some)
    }

    /// Reads one answer, and returns its ID.
    fn receive(&mut self, deadline: Instant) -> io::Result<u64> {
        loop {
            if self.socket.buffer().is_empty() {
                self.guard.await_answer(self.socket.get_ref().as_fd(), deadline)?;
            }
            match (&mut self.socket).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut self.partial) {
                Err(error) if is_timeout(&error) => continue,
                other => other?,
            };
            if !self.partial.ends_with(b"\n") {
                return Err(io::Error::other("it ended without an answer"));
            }
            let Numbered { id, body } = serde_json::from_slice(&std::mem::take(&mut self.partial))?;
            // An ID that is not in `open` is a late answer to an abandoned request.
            self.open.entry(id).and_modify(|answer| *answer = Some((body, Instant::now())));
            self.unanswered.remove(&id);
            return Ok(id);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.nvml.kill(
                worker,
                std::mem::take(&mut self.timed_out),
                self.unanswered.values().cloned().collect(),
            );
        }
    }
}

fn worker_failed(error: impl ToString) -> NvmlError {
    NvmlError::Worker(error.to_string())
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}
