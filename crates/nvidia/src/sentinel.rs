//! Keeps watch over GPUs: listens for their XIDs, and takes their pulse.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::mig::Mig;
use crate::nvml::protocol::{Request, XidFacts};
use crate::nvml::{Access, Session};
use crate::{Fabric, Gpu, Inventory, Nvml, NvmlError, Placement};

/// Together, these three bound the time in which a hang is noticed.
const PULSE_INTERVAL: Duration = Duration::from_secs(3);
const PULSE_LIMIT: Duration = Duration::from_secs(5);
/// For all GPUs in turn. After that, each is asked on a thread of its own.
const IN_TURN_LIMIT: Duration = Duration::from_millis(500);
/// Two of these fit between two pulses.
const CONFIRMATION_LIMIT: Duration = Duration::from_secs(1);
const FIRST_CONFIRMATION_PAUSE: Duration = Duration::from_secs(30);

/// What a watch has found. A GPU is named by its UUID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sign {
    /// The driver reported an error.
    Xid {
        /// Where.
        gpu: String,
        /// Its number.
        code: u64,
        /// The GPU instance that it was traced to.
        placement: Option<Placement>,
    },
    /// A GPU was asked something trivial.
    Pulse(String, Result<(), NvmlError>),
    /// XIDs may go unnoticed, for this reason.
    Deaf(String),
}

/// One watch. It has the driver open until it is dropped.
pub struct Sentinel {
    session: Session,
    gpus: Vec<Gpu>,
    /// Signs that the start found.
    early: Vec<Sign>,
    next_pulse: Instant,
    all_have_answered: bool,
    /// When a confirmation last went unanswered, and for how long none follows. That doubles, so that none pile up.
    unanswered: Option<(Instant, Duration)>,
}

impl Sentinel {
    /// Starts to watch GPUs that this `nvml` has discovered. Earlier XIDs are not reported.
    pub fn start(nvml: &Nvml, library: &Path, gpus: &[Gpu]) -> Result<Self, NvmlError> {
        Self::begin(nvml, library, gpus, Access::Watching)
    }

    /// Starts the next watch before it ends this one, so that no XID falls between them. Also returns
    /// this one's last signs.
    pub fn hand_over(
        mut self,
        nvml: &Nvml,
        library: &Path,
        gpus: &[Gpu],
    ) -> (Vec<Sign>, Result<Self, NvmlError>) {
        let next = Self::begin(nvml, library, gpus, Access::Relieving);
        (self.xids(Duration::ZERO).unwrap_or_default(), next)
    }

    fn begin(nvml: &Nvml, library: &Path, gpus: &[Gpu], access: Access<'_>) -> Result<Self, NvmlError> {
        let (session, _) = Session::start(nvml, library, access)?;
        let mut sentinel = Self {
            session,
            gpus: gpus.into(),
            early: Vec::new(),
            next_pulse: Instant::now(),
            all_have_answered: false,
            unanswered: None,
        };
        for (gpu, answer) in sentinel.ask_each(|index| Request::Subscribe { index })? {
            sentinel.early.extend(answer.err().map(|cause| Sign::Deaf(format!("{gpu}: {cause}"))));
        }
        Ok(sentinel)
    }

    /// Returns within a few seconds. After an error the watch is over.
    pub fn signs(&mut self) -> Result<Vec<Sign>, NvmlError> {
        let mut signs = std::mem::take(&mut self.early);
        match self.xids(self.next_pulse.saturating_duration_since(Instant::now())) {
            Ok(xids) => signs.extend(xids),
            Err(NvmlError::Refused(cause)) => signs.push(Sign::Deaf(cause)),
            Err(error) => return Err(error),
        }
        // Also after an XID, which may be a GPU's last word.
        match self.pulses() {
            Ok(pulses) => signs.extend(pulses.into_iter().map(|(gpu, answer)| Sign::Pulse(gpu, answer))),
            Err(error) if signs.is_empty() => return Err(error),
            // The next call fails in the same way, and these signs are not lost.
            Err(_) => {}
        }
        self.next_pulse = Instant::now() + PULSE_INTERVAL;
        Ok(signs)
    }

    /// Whether what no file shows, the MIG modes and the fabric, is still as in this inventory of the same GPUs.
    ///
    /// That is far cheaper than another inventory, for which NVML starts again.
    pub fn confirms(&mut self, inventory: &Inventory) -> bool {
        if self.unanswered.is_some_and(|(at, pause)| at.elapsed() < pause) {
            return false;
        }
        let mut gpus = Vec::from_iter(&inventory.gpus);
        gpus.sort_by_key(|gpu| gpu.index);
        let indexes = Vec::from_iter(gpus.iter().map(|gpu| gpu.index));
        let of_each = |request: fn(u32) -> Request| indexes.iter().copied().map(request).collect();
        let is_same = |(gpu, now): (&&Gpu, Result<Mig, _>)| {
            now.is_ok_and(|now| (now.enabled, now.pending) == (gpu.mig.enabled, gpu.mig.pending))
        };
        let mut compare = || {
            let modes =
                self.session.ask_in_turn(of_each(|index| Request::MigMode { index }), CONFIRMATION_LIMIT)?;
            let fabric =
                self.session.ask_in_turn(of_each(|index| Request::Fabric { index }), CONFIRMATION_LIMIT)?;
            Some(gpus.iter().zip(modes).all(is_same) && Fabric::of(&indexes, fabric) == inventory.fabric)
        };
        compare().unwrap_or_else(|| {
            let pause =
                self.unanswered.map_or(FIRST_CONFIRMATION_PAUSE, |(_, pause)| pause.saturating_mul(2));
            self.unanswered = Some((Instant::now(), pause));
            false
        })
    }

    fn pulses(&mut self) -> Result<Vec<GpuAnswer>, NvmlError> {
        let pulse = |index| Request::Pulse { index };
        let requests = self.gpus.iter().map(|gpu| pulse(gpu.index)).collect();
        let in_turn = self.all_have_answered.then(|| self.session.ask_in_turn(requests, IN_TURN_LIMIT));
        let pulses = match in_turn.flatten() {
            Some(answers) => self.gpus.iter().map(|gpu| gpu.uuid.clone()).zip(answers).collect(),
            None => self.ask_each(pulse)?,
        };
        self.all_have_answered = pulses.iter().all(|(_, answer)| answer.is_ok());
        Ok(pulses)
    }

    fn xids(&mut self, wait: Duration) -> Result<Vec<Sign>, NvmlError> {
        let xids: Vec<XidFacts> = self.session.ask(Request::Xids { wait })?;
        Ok(xids.iter().filter_map(|xid| self.trace(xid)).collect())
    }

    /// An XID whose instance can't be found counts against the whole GPU.
    fn trace(&mut self, xid: &XidFacts) -> Option<Sign> {
        let (gpu, limit) = (self.gpus.iter().find(|gpu| gpu.index == xid.index)?, self.limit());
        let locate = |instance_id| {
            let request = Request::Locate { index: gpu.index, instance_id };
            let asked = self.session.ask_all(vec![request], limit).remove(0);
            let known = gpu.mig.instances.iter().find(|instance| instance.id == instance_id);
            asked.ok().or(known.map(|instance| instance.placement))
        };
        Some(Sign::Xid { gpu: gpu.uuid.clone(), code: xid.code, placement: xid.instance_id.and_then(locate) })
    }

    /// Fails if the worker does, since that says nothing about any GPU.
    fn ask_each(&mut self, request: fn(u32) -> Request) -> Result<Vec<GpuAnswer>, NvmlError> {
        let requests = self.gpus.iter().map(|gpu| request(gpu.index)).collect();
        let of_gpu = |(gpu, answer): (&Gpu, _)| match answer {
            Err(error @ (NvmlError::MadeWay | NvmlError::Worker(_))) => Err(error),
            answer => Ok((gpu.uuid.clone(), answer)),
        };
        self.gpus.iter().zip(self.session.ask_all(requests, self.limit())).map(of_gpu).collect()
    }

    fn limit(&self) -> Duration {
        PULSE_LIMIT.min(self.session.deadlines().query)
    }
}

type GpuAnswer = (String, Result<(), NvmlError>);
