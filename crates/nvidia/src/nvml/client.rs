//! Starts and kills NVML workers, and tracks the workers that survive `SIGKILL`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder};

use super::lock::{Access, NvmlGuard};
use super::protocol::GpuId;
use super::transcript::Transcript;
use crate::types::{Gpu, MAX_STUCK_WORKERS, NvmlError, PciAddress};

/// How often a killed worker is checked for its exit, for about a second in all.
const EXIT_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(1)).with_max_times(10);

/// How long NVML may take.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    /// The deadline for changes and for initialisation, which wakes every GPU that is not in persistence
    /// mode.
    pub slow: Duration,
    /// The deadline for the queries about one GPU. It extends up to `slow` while another worker changes a
    /// GPU.
    pub query: Duration,
}

/// Starts NVML workers, and tracks those that survive `SIGKILL`.
#[derive(Clone, Debug)]
pub struct Nvml {
    program: PathBuf,
    arguments: Vec<OsString>,
    pub(super) deadlines: Deadlines,
    lock_directory: Option<PathBuf>,
    pub(super) only: Option<Vec<PciAddress>>,
    killed: Arc<Mutex<Vec<KilledWorker>>>,
    /// The address of each discovered GPU, by UUID.
    addresses: Arc<Mutex<BTreeMap<String, PciAddress>>>,
    pub(super) transcript: Option<Transcript>,
}

/// A worker that was killed but has not exited.
#[derive(Debug)]
struct KilledWorker {
    worker: Child,
    at: Instant,
    /// The GPUs whose requests timed out. They get no more requests until this worker exits.
    stuck_on: Vec<GpuId>,
    /// The GPUs that had a request in flight. They count as stuck if the worker outlives the query deadline.
    pending_on: Vec<GpuId>,
    /// The address list that the worker's GPU indexes refer to.
    only: Option<Vec<PciAddress>>,
}

impl Nvml {
    /// `program`, given `arguments`, must call [`serve_worker`](crate::serve_worker).
    pub fn new(program: impl Into<PathBuf>, arguments: Vec<OsString>, deadlines: Deadlines) -> Self {
        Self {
            program: program.into(),
            arguments,
            deadlines,
            lock_directory: None,
            only: None,
            killed: Arc::default(),
            addresses: Arc::default(),
            transcript: None,
        }
    }

    /// Coordinates workers through lock files in this directory, across all processes that use it.
    #[must_use]
    pub fn locking_in(self, directory: impl Into<PathBuf>) -> Self {
        Self { lock_directory: Some(directory.into()), ..self }
    }

    /// Restricts workers to the GPUs at these addresses. A GPU's index is then its position in the list.
    #[must_use]
    pub fn only_for(&self, gpus: Vec<PciAddress>) -> Self {
        Self { only: Some(gpus), ..self.clone() }
    }

    /// Restricts workers to these GPUs, and gives each the index that it has in such a worker. Returns `None` if a GPU's
    /// address is unknown.
    pub fn renumbering(&self, gpus: &mut [Gpu]) -> Option<Self> {
        let addresses = gpus.iter().map(|gpu| gpu.pci_address).collect::<Option<_>>()?;
        (0..).zip(gpus).for_each(|(index, gpu)| gpu.index = index);
        Some(self.only_for(addresses))
    }

    /// For a program that opens every GPU, so that its locks cover the whole node.
    pub(super) fn for_all_gpus(&self) -> Self {
        Self { only: None, ..self.clone() }
    }

    /// Records each discovery request, its answer and its duration in this transcript.
    #[must_use]
    pub fn recording_in(self, transcript: &Transcript) -> Self {
        Self { transcript: Some(transcript.clone()), ..self }
    }

    pub(crate) fn remember_addresses(&self, gpus: &[Gpu]) {
        let found = gpus.iter().filter_map(|gpu| Some((gpu.uuid.clone(), gpu.pci_address?)));
        self.addresses.lock().unwrap_or_else(PoisonError::into_inner).extend(found);
    }

    /// Restricts a worker to the GPU that it changes. Waking the other GPUs would take seconds, and a slow
    /// GPU would stall the change.
    pub(super) fn narrowed_for(&self, access: Access<'_>) -> Self {
        let addresses = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
        let is_reached = |address: &&PciAddress| self.only.as_ref().is_none_or(|only| only.contains(address));
        let address = access.gpu().and_then(|gpu| addresses.get(gpu)).filter(is_reached);
        address.map_or_else(|| self.clone(), |address| self.only_for(vec![*address]))
    }

    /// Whether `self` and `other` open the same GPUs, under the same indexes.
    pub fn reaches_same_gpus(&self, other: &Self) -> bool {
        self.only == other.only
    }

    pub(super) fn is_stuck_on(&self, gpu: &GpuId) -> bool {
        let means_the_same =
            |killed: &KilledWorker| matches!(gpu, GpuId::Uuid(_)) || killed.only == self.only;
        let is_overdue = |killed: &KilledWorker| {
            killed.pending_on.contains(gpu) && killed.at.elapsed() >= self.deadlines.query
        };
        self.reap()
            .iter()
            .any(|killed| (killed.stuck_on.contains(gpu) || is_overdue(killed)) && means_the_same(killed))
    }

    /// Waits for recently killed workers to exit, and returns whether there were any. An exiting worker still
    /// holds its GPUs, for seconds without persistence mode.
    pub(crate) fn wait_for_killed_workers(&self) -> bool {
        let is_any_dying = || self.reap().iter().any(|killed| killed.at.elapsed() < self.deadlines.query);
        let had_any = is_any_dying();
        while is_any_dying() {
            std::thread::sleep(Duration::from_millis(20));
        }
        had_any
    }

    /// Makes every worker close these GPUs, and keeps new workers from opening them until the guard is dropped.
    pub(crate) fn lock_for_reset(&self, first: &str, gpus: Vec<PciAddress>) -> Result<NvmlGuard, NvmlError> {
        let guard = self.only_for(gpus).lock(Access::SwitchingMode(first, self.deadlines.slow))?;
        self.wait_for_killed_workers();
        Ok(guard)
    }

    pub(super) fn lock(&self, access: Access<'_>) -> Result<NvmlGuard, NvmlError> {
        let wait = |directory| NvmlGuard::wait(directory, access, self.only.as_deref(), self.deadlines.slow);
        self.lock_directory.as_deref().map_or(Ok(NvmlGuard::default()), wait)
    }

    pub(super) fn command(&self, library: &Path) -> Result<Command, NvmlError> {
        // Closing a GPU that is not in persistence mode takes as long as opening it.
        let is_stuck = |killed: &&KilledWorker| {
            killed.stuck_on.is_empty()
                && killed.pending_on.is_empty()
                && killed.at.elapsed() >= self.deadlines.slow
        };
        if self.reap().iter().filter(is_stuck).count() >= MAX_STUCK_WORKERS {
            return Err(NvmlError::Stuck);
        }
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        // NVML opens libcuda by name. A host's general directory would also bring a foreign libc.
        if let Some(directory) = library.parent().filter(|directory| !directory.join("libc.so.6").exists()) {
            command.env("LD_LIBRARY_PATH", directory);
        }
        Ok(command)
    }

    /// Kills a worker and waits briefly for its exit. A worker that has not exited by then is tracked in
    /// `killed`.
    pub(super) fn kill(&self, mut worker: Child, stuck_on: Vec<GpuId>, pending_on: Vec<GpuId>) {
        let _ = worker.kill();
        let has_exited = || if is_running(&mut worker) { Err(()) } else { Ok(()) };
        if has_exited.retry(EXIT_BACKOFF).sleep(std::thread::sleep).call().is_ok() {
            return;
        }
        self.reap().push(KilledWorker {
            worker,
            at: Instant::now(),
            stuck_on,
            pending_on,
            only: self.only.clone(),
        });
    }

    fn reap(&self) -> MutexGuard<'_, Vec<KilledWorker>> {
        let mut killed = self.killed.lock().unwrap_or_else(PoisonError::into_inner);
        killed.retain_mut(|killed| is_running(&mut killed.worker));
        killed
    }
}

fn is_running(worker: &mut Child) -> bool {
    matches!(worker.try_wait(), Ok(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates two unkillable workers with processes that are never killed, since no test can make a
    /// process ignore SIGKILL.
    fn with_two_stuck_on(gpus: &[GpuId], slow: Duration, check: impl FnOnce(&Nvml)) -> Nvml {
        let nvml = Nvml::new("/bin/true", Vec::new(), Deadlines { slow, query: slow });
        let workers = [(); 2].map(|()| Command::new("sleep").arg("60").spawn().unwrap());
        nvml.reap().extend(workers.map(|worker| KilledWorker {
            worker,
            at: Instant::now(),
            stuck_on: gpus.into(),
            pending_on: Vec::new(),
            only: None,
        }));
        check(&nvml);
        let stuck: Vec<_> = nvml.reap().drain(..).collect();
        stuck.into_iter().for_each(|killed| nvml.kill(killed.worker, killed.stuck_on, killed.pending_on));
        nvml
    }

    #[test]
    fn no_worker_starts_while_two_have_long_outlived_their_kill() {
        let start = |nvml: &Nvml| nvml.command(Path::new("/library")).map(drop);
        with_two_stuck_on(&[], Duration::MAX, |nvml| assert_eq!(start(nvml), Ok(())));
        let freed =
            with_two_stuck_on(&[], Duration::ZERO, |nvml| assert_eq!(start(nvml), Err(NvmlError::Stuck)));
        assert_eq!(start(&freed), Ok(()));
    }

    #[test]
    fn preempted_workers_that_survive_their_kill_block_the_gpu_they_were_querying() {
        for (deadline, is_stuck) in [(Duration::MAX, false), (Duration::ZERO, true)] {
            with_two_stuck_on(&[], deadline, |nvml| {
                nvml.reap().iter_mut().for_each(|killed| killed.pending_on = vec![GpuId::Index(1)]);
                assert!(nvml.command(Path::new("/library")).is_ok());
                assert_eq!([0, 1].map(|gpu| nvml.is_stuck_on(&GpuId::Index(gpu))), [false, is_stuck]);
            });
        }
    }

    #[test]
    fn workers_that_are_stuck_on_one_gpu_block_only_that_gpu() {
        let [unhealthy, other] = [0, 1].map(GpuId::Index);
        let freed = with_two_stuck_on(std::slice::from_ref(&unhealthy), Duration::ZERO, |nvml| {
            assert!(nvml.command(Path::new("/library")).is_ok());
            assert_eq!((nvml.is_stuck_on(&unhealthy), nvml.is_stuck_on(&other)), (true, false));
            let without_it = nvml.only_for(vec!["0000:02:00.0".parse().unwrap()]);
            assert!(!without_it.is_stuck_on(&unhealthy), "its index is now the other's");
        });
        assert!(!freed.is_stuck_on(&unhealthy));
    }
}
