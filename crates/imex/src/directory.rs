//! The directory that the plugin and the supervisor share.
//!
//! ```text
//! request.json       the daemon that the plugin wants, and its peers
//! report.json        the daemon's state
//! node-report.json   the plugin's last report to the controller
//! supervisor         locked while a supervisor runs
//! changing           locked while the plugin checks that no job runs, and then stops the daemon
//! retired            the UID of an IMEX pod that has been deleted
//! pause              touched while a GPU's reset waits for the daemon to close the GPU
//! daemon/            the daemon's configuration and control socket
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use model::domains::NodeReport;
use store::{Error, Lock, StoredFile};

use crate::request::{Report, Request, State};

const SUPERVISOR: &str = "supervisor";
const CHANGING: &str = "changing";
const RETIRED: &str = "retired";
const BEING_REPLACED: &str = "nvidia-imex is being replaced";
const PAUSE: &str = "pause";
/// Longer than the longest time between two attempts at a reset.
const PAUSE_LIFE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Directory {
    pub path: PathBuf,
    pub request: StoredFile<Request>,
    pub report: StoredFile<Report>,
    pub node_report: StoredFile<NodeReport>,
}

/// The state of the daemon that the plugin has requested.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Unwanted,
    Unsupervised,
    Supervised(Box<Request>, Report),
}

impl Directory {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            request: StoredFile::new(path.join("request.json"), false),
            report: StoredFile::new(path.join("report.json"), false),
            node_report: StoredFile::new(path.join("node-report.json"), false),
        }
    }

    pub fn create(&self) -> Result<(), Error> {
        fs::create_dir_all(self.for_the_daemon()).map_err(self.failed(""))
    }

    pub fn status(&self) -> Result<Status, Error> {
        let Some(request) = self.request.read()? else { return Ok(Status::Unwanted) };
        if !self.is_supervised()? {
            return Ok(Status::Unsupervised);
        }
        let mut report = self.report.read()?.unwrap_or_default();
        if report.id != request.id {
            report.state = State::Starting;
        }
        Ok(Status::Supervised(request.into(), report))
    }

    /// Fails unless a job may start on the daemon of this clique.
    ///
    /// A prepare checks this after it has written its record. The plugin looks for records after it has taken
    /// [`Self::lock_for_a_change`]. So one of the two always sees the other.
    pub fn require_ready(&self, clique: &str) -> Result<(), String> {
        if self.is_locked(CHANGING).map_err(|error| error.to_string())? {
            return Err(BEING_REPLACED.into());
        }
        match self.status().map_err(|error| error.to_string())? {
            Status::Supervised(request, _) if request.daemon.clique != clique => {
                Err(format!("nvidia-imex has not yet joined the clique {clique}"))
            }
            Status::Supervised(_, report) if self.is_retired(&report.pod) => Err(BEING_REPLACED.into()),
            status => status.problem().map_or(Ok(()), Err),
        }
    }

    /// No job can start while the lock is held. It does not wait, since the holder may be a task on the same thread.
    pub fn lock_for_a_change(&self) -> Result<Option<Lock>, Error> {
        File::create(self.path.join(CHANGING)).and_then(Lock::if_free).map_err(self.failed(CHANGING))
    }

    /// Keeps jobs off the daemon of the pod with this UID, which is about to stop. An empty UID undoes that.
    pub fn retire(&self, pod: &str) -> Result<(), Error> {
        fs::write(self.path.join(RETIRED), pod).map_err(self.failed(RETIRED))
    }

    pub fn is_supervised(&self) -> Result<bool, Error> {
        self.is_locked(SUPERVISOR)
    }

    /// Asks for the daemon to be stopped for a short time, if the node has no job.
    pub fn ask_for_a_pause(&self) -> Result<(), Error> {
        fs::write(self.path.join(PAUSE), "reset").map_err(self.failed(PAUSE))
    }

    pub fn is_pause_asked_for(&self) -> bool {
        let touched = self.path.join(PAUSE).metadata().and_then(|file| file.modified());
        touched.is_ok_and(|at| at.elapsed().is_ok_and(|age| age < PAUSE_LIFE))
    }

    pub fn end_the_pause(&self) {
        let _ = fs::remove_file(self.path.join(PAUSE));
    }

    /// Waits until no other supervisor runs. That one's report is gone before anyone can see the new one running.
    pub(crate) fn become_supervisor(&self) -> Result<[Lock; 2], Error> {
        let turn = File::open(&self.path).and_then(Lock::wait).map_err(self.failed(""))?;
        self.report.remove()?;
        Ok([self.lock(SUPERVISOR)?, turn])
    }

    pub(crate) fn for_the_daemon(&self) -> PathBuf {
        self.path.join("daemon")
    }

    fn is_retired(&self, pod: &str) -> bool {
        !pod.is_empty() && fs::read_to_string(self.path.join(RETIRED)).is_ok_and(|retired| retired == pod)
    }

    fn lock(&self, name: &str) -> Result<Lock, Error> {
        File::create(self.path.join(name)).and_then(Lock::wait).map_err(self.failed(name))
    }

    fn is_locked(&self, name: &str) -> Result<bool, Error> {
        match File::open(self.path.join(name)).map(|file| file.try_lock_shared()) {
            Ok(Ok(())) => Ok(false),
            Ok(Err(TryLockError::WouldBlock)) => Ok(true),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
            Err(cause) | Ok(Err(TryLockError::Error(cause))) => Err(self.failed(name)(cause)),
        }
    }

    fn failed(&self, name: &str) -> impl FnOnce(io::Error) -> Error + use<> {
        let path = self.path.join(name);
        move |cause| Error::Io(path, cause)
    }
}

impl Status {
    /// Why the daemon can't serve a job.
    pub fn problem(&self) -> Option<String> {
        Some(match self {
            Self::Unwanted => "nvidia-imex has not been started yet".into(),
            Self::Unsupervised => {
                "the node's imex pod is not running; see `kubectl describe daemonset` in the driver's namespace"
                    .into()
            }
            Self::Supervised(_, report) => match report.state {
                State::Ready => return None,
                State::Starting => "nvidia-imex is starting".into(),
                State::Unresponsive => {
                    "nvidia-imex is not answering, or is waiting for a former peer. It is restarted once the node \
                     has no job"
                        .into()
                }
                State::Failed => report.last_failure.clone(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_job_starts_during_a_change_or_on_a_deleted_pod_and_a_second_change_does_not_wait() {
        let temporary = tempfile::tempdir().unwrap();
        let directory = Directory::new(temporary.path());
        let daemon =
            json!({"driverLoad": "", "volume": "", "clique": "a", "size": 1, "slot": 0, "nodes": {}});
        let request = serde_json::from_value(json!({"id": "1", "daemon": daemon, "peers": []})).unwrap();
        let report = Report { id: "1".into(), state: State::Ready, pod: "old".into(), ..Default::default() };
        let _supervisor = directory.become_supervisor().unwrap();
        directory.request.write(&request).and_then(|()| directory.report.write(&report)).unwrap();
        assert_eq!(["a", "b"].map(|clique| directory.require_ready(clique).is_ok()), [true, false]);

        let change = directory.lock_for_a_change().unwrap();
        assert!(directory.lock_for_a_change().unwrap().is_none() && directory.require_ready("a").is_err());
        drop(change);
        let is_ready_after = |pod| directory.retire(pod).is_ok() && directory.require_ready("a").is_ok();
        assert_eq!(["old", "other", ""].map(is_ready_after), [false, true, true]);
    }
}
