//! One worker, from its start to its death.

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
use super::protocol::{Numbered, Request, SystemFacts, Which};
use crate::types::{NvmlError, PciAddress};

const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// How long half an answer can keep the deadline from being checked.
const STALL: Duration = Duration::from_millis(200);

/// How soon the end of a change, which has excused a late answer, is noticed.
const GLANCE: Duration = Duration::from_millis(200);

/// What the worker said, and when.
type Answer = (Result<Value, String>, Instant);

/// A question that has been sent. [`Session::take`] gives its answer.
pub(crate) struct Ticket {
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
    /// The questions that someone still has a ticket for, each with its answer.
    open: BTreeMap<u64, Option<Answer>>,
    /// The GPU of each question that has had no answer, also of those that were given up.
    unanswered: BTreeMap<u64, Which>,
    /// When a change to a GPU was last seen to be under way.
    excused_at: Option<Instant>,
    has_made_way: bool,
    /// The GPUs that missed a deadline.
    silent: Vec<Which>,
    /// Released after the worker is killed.
    turn: NvmlGuard,
}

impl Session {
    pub(crate) fn start(
        nvml: &Nvml,
        library: &Path,
        access: Access<'_>,
    ) -> Result<(Self, SystemFacts), NvmlError> {
        let nvml = &nvml.narrowed_for(access);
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
            open: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            excused_at: None,
            has_made_way: false,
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

    /// Whether a mode change has cost it an answer.
    pub(crate) fn has_made_way(&self) -> bool {
        self.has_made_way
    }

    /// Lets a watch that is about to make way collect its last answers.
    pub(crate) fn stop_making_way(&mut self) {
        self.turn.stop_making_way();
    }

    /// Whether another worker is changing this GPU's MIG mode, or is waiting to.
    pub(crate) fn sees_a_switch_of(&self, gpu: PciAddress) -> bool {
        self.turn.sees_a_switch_of(gpu)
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
        let answers: Vec<Result<T, String>> = self.ask_briefly(Request::InTurn(requests), limit)?.ok()?;
        Some(answers.into_iter().map(|answer| answer.map_err(NvmlError::Refused)).collect())
    }

    /// `None` if the answer takes longer than this, which is then held against nobody.
    pub(crate) fn ask_briefly<T: DeserializeOwned>(
        &mut self,
        request: Request,
        limit: Duration,
    ) -> Option<Result<T, NvmlError>> {
        let ticket = self.send(vec![request]).ok()?.pop()?;
        let answer = self.wait(&[&ticket], limit).ok().and_then(|()| self.take(&ticket));
        self.open.remove(&ticket.id);
        answer
    }

    pub(crate) fn is_stuck_on(&self, gpu: &Which) -> bool {
        self.silent.contains(gpu) || self.nvml.is_stuck_on(gpu)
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

    /// A GPU that has a call stuck already is not asked, so that threads and workers don't pile up on it.
    fn ask_all<T: DeserializeOwned>(
        &mut self,
        requests: Vec<Request>,
        limit: Duration,
    ) -> Vec<Result<T, NvmlError>> {
        let is_stuck = |request: &Request| request.subject().is_some_and(|gpu| self.is_stuck_on(&gpu));
        let stuck = Vec::from_iter(requests.iter().map(is_stuck));
        let asked =
            requests.into_iter().zip(&stuck).filter(|(_, is_stuck)| !**is_stuck).map(|(request, _)| request);
        let tickets = match self.send(asked.collect()) {
            Ok(tickets) => tickets,
            Err(error) => return stuck.iter().map(|_| Err(error.clone())).collect(),
        };
        let all = Vec::from_iter(&tickets);
        let mut outcome = self.wait(&all, limit);
        while outcome.is_ok()
            && all.iter().any(|ticket| !self.is_answered(ticket))
            && !self.is_overdue(all[0], limit)
        {
            outcome = self.wait(&all, GLANCE);
        }
        let unanswered = outcome.err().unwrap_or(NvmlError::Hung(limit));
        let mut answers = tickets.iter().map(|ticket| {
            self.take(ticket).unwrap_or_else(|| {
                self.open.remove(&ticket.id);
                Err(self.give_up(ticket, unanswered.clone()))
            })
        });
        let answer = |is_stuck: &bool| {
            (!is_stuck).then(|| answers.next()).flatten().unwrap_or(Err(NvmlError::Hung(limit)))
        };
        stuck.iter().map(answer).collect()
    }

    /// Asks, and waits for nothing.
    pub(crate) fn send(&mut self, requests: Vec<Request>) -> Result<Vec<Ticket>, NvmlError> {
        let (mut tickets, mut lines) = (Vec::new(), String::new());
        for request in requests {
            let id = self.next_id;
            self.next_id += 1;
            lines +=
                &(serde_json::to_string(&Numbered { id, body: &request }).map_err(worker_failed)? + "\n");
            self.open.insert(id, None);
            self.unanswered.extend(request.subject().map(|gpu| (id, gpu)));
            tickets.push(Ticket { id, request, asked_at: Instant::now() });
        }
        self.socket.get_mut().write_all(lines.as_bytes()).map_err(worker_failed).map(|()| tickets)
    }

    /// Returns when all are answered, or when none has been for `limit`. NVML wakes GPUs one after the other,
    /// so the last of many may take far longer than any one does.
    pub(crate) fn wait(&mut self, tickets: &[&Ticket], limit: Duration) -> Result<(), NvmlError> {
        let mut deadline = Instant::now() + limit;
        while tickets.iter().any(|ticket| !self.is_answered(ticket)) {
            match self.receive(deadline) {
                Ok(id) if tickets.iter().any(|ticket| ticket.id == id) => deadline = Instant::now() + limit,
                Ok(_) => {}
                Err(error) if is_timeout(&error) => break,
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                    self.has_made_way = true;
                    return Err(NvmlError::MadeWay);
                }
                Err(error) => return Err(worker_failed(error)),
            }
        }
        Ok(())
    }

    /// The answer, if it has come. It is given once.
    pub(crate) fn take<T: DeserializeOwned>(&mut self, ticket: &Ticket) -> Option<Result<T, NvmlError>> {
        let (answer, at) = self.is_answered(ticket).then(|| self.open.remove(&ticket.id))???;
        let answer = answer.map_err(NvmlError::Refused);
        self.nvml
            .transcript
            .iter()
            .for_each(|transcript| transcript.add(&ticket.request, &answer, at - ticket.asked_at));
        Some(answer.and_then(|value| serde_json::from_value(value).map_err(worker_failed)))
    }

    /// Whether a question has had its time. While a GPU is changed the driver may answer nobody, so the time
    /// counts from the end of that, within the longer deadline.
    pub(crate) fn is_overdue(&mut self, ticket: &Ticket, limit: Duration) -> bool {
        if self.turn.sees_a_change() {
            self.excused_at = Some(Instant::now());
        }
        let waited = ticket.asked_at.elapsed();
        waited >= limit
            && (waited >= self.nvml.deadlines.slow || self.excused_at.is_none_or(|at| at.elapsed() >= limit))
    }

    /// Notes that a question has got no answer, for this reason.
    pub(crate) fn give_up(&mut self, ticket: &Ticket, cause: NvmlError) -> NvmlError {
        let subject = ticket.request.subject().filter(|gpu| !self.silent.contains(gpu));
        self.silent.extend(subject.filter(|_| matches!(cause, NvmlError::Hung(_))));
        let time = ticket.asked_at.elapsed();
        self.nvml
            .transcript
            .iter()
            .for_each(|transcript| transcript.add(&ticket.request, &Err(cause.clone()), time));
        cause
    }

    fn is_answered(&self, ticket: &Ticket) -> bool {
        self.open.get(&ticket.id).is_some_and(Option::is_some)
    }

    /// Reads one answer, and returns its ID.
    fn receive(&mut self, deadline: Instant) -> io::Result<u64> {
        loop {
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
            let Numbered { id, body } = serde_json::from_slice(&std::mem::take(&mut self.partial))?;
            // Any other is a late answer to a question that was given up.
            self.open.entry(id).and_modify(|answer| *answer = Some((body, Instant::now())));
            self.unanswered.remove(&id);
            return Ok(id);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.nvml.dismiss(
                worker,
                std::mem::take(&mut self.silent),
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
