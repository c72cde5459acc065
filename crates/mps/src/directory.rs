//! The client side: writes daemon specs, and reads the daemons' status.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::DaemonSpec;
use crate::daemon_spec::{SpecFile, is_name};
use crate::error::Error;
use crate::files::{self, TRAVERSE_ONLY, failed_to, if_exists};
use crate::run_directory::RunDirectory;

const MAX_SOCKET_PATH: usize = 107;
const LONGEST_SOCKET: &str = "control_privileged";

/// The directory through which clients request daemons from the supervisor. A daemon's ID has up to 64
/// letters, digits and dashes.
#[derive(Clone, Debug)]
pub struct Directory {
    path: PathBuf,
    boot_id: PathBuf,
}

/// The state of a requested daemon.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// There is no spec with this ID.
    Unwanted,
    /// No supervisor is running on this node.
    Unsupervised,
    /// The supervisor has not finished its first attempt.
    Starting,
    /// The daemon is running with the limits of the current spec.
    Ready,
    /// Why the daemon is not running, with its last output. If the spec is valid, the supervisor keeps
    /// retrying.
    Failed(String),
}

impl Directory {
    /// Uses the directory at `path`, which must be absolute. The boot ID is read below `proc_root`, which is
    /// usually `/proc`.
    pub fn new(path: impl Into<PathBuf>, proc_root: &Path) -> Self {
        Self { path: path.into(), boot_id: proc_root.join("sys/kernel/random/boot_id") }
    }

    /// Requests a daemon until the next reboot. An equal spec changes nothing. A different spec restarts the
    /// daemon, which ends its clients' work.
    pub fn want(&self, id: &str, daemon: &DaemonSpec) -> Result<(), Error> {
        let socket = self.pipe_directory(id)?.join(LONGEST_SOCKET);
        if socket.as_os_str().len() > MAX_SOCKET_PATH {
            return Err(Error::Invalid(format!(
                "{} is longer than the {MAX_SOCKET_PATH} bytes of a socket's path; use a shorter MPS directory",
                socket.display()
            )));
        }
        let boot_id = self.boot_id()?;
        let text = SpecFile::text(daemon, &boot_id).map_err(Error::Invalid)?;
        self.create()?;
        let _writing = files::lock(&self.specs())?;
        match self.spec(id)?.map(|earlier| SpecFile::daemon(&earlier, &boot_id)) {
            Some(Ok(earlier)) if earlier == *daemon => Ok(()),
            _ => files::replace(&self.spec_file(id)?, &text),
        }
    }

    /// The spec with this ID, if it is valid and from this boot.
    pub fn wanted(&self, id: &str) -> Result<Option<DaemonSpec>, Error> {
        let boot_id = self.boot_id()?;
        Ok(self.spec(id)?.and_then(|spec| SpecFile::daemon(&spec, &boot_id).ok()))
    }

    /// The daemon's current state. This reads a few small files, and does not block.
    pub fn status(&self, id: &str) -> Result<Status, Error> {
        let Some(spec) = self.spec(id)? else { return Ok(Status::Unwanted) };
        if let Err(reason) = SpecFile::daemon(&spec, &self.boot_id()?) {
            return Ok(Status::Failed(reason));
        }
        if !self.is_supervised()? {
            return Ok(Status::Unsupervised);
        }
        Ok(match self.run_directory(id)?.outcome_of(&spec)? {
            None => Status::Starting,
            Some(Ok(())) => Status::Ready,
            Some(Err(reason)) => Status::Failed(reason),
        })
    }

    /// Removes the spec, if there is one. Follow this call with [`Self::wait_until_gone`].
    pub fn withdraw(&self, id: &str) -> Result<(), Error> {
        files::remove(&self.spec_file(id)?)
    }

    /// Waits until a withdrawn daemon's processes and directories are gone. This works without a supervisor.
    pub fn wait_until_gone(&self, id: &str, limit: Duration) -> Result<(), Error> {
        let (run_directory, start) = (self.run_directory(id)?, Instant::now());
        loop {
            // While the spec exists, clients may be using the directories, even if the daemon is down.
            if self.spec(id)?.is_some() {
                return Err(Error::Invalid(format!(
                    "the MPS daemon {id} is still wanted; withdraw it first"
                )));
            } else if run_directory.remove_if_abandoned()? {
                return Ok(());
            } else if start.elapsed() >= limit {
                return Err(Error::Lingering(id.into(), limit));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Every ID that has a spec or a run directory.
    pub fn ids(&self) -> Result<BTreeSet<String>, Error> {
        let mut ids = BTreeSet::new();
        for path in [self.specs(), self.run_directories()] {
            for entry in
                if_exists(fs::read_dir(&path)).map_err(failed_to("list", &path))?.into_iter().flatten()
            {
                let name = entry.map_err(failed_to("list", &path))?.file_name();
                ids.extend(name.into_string().ok().filter(|name| is_name(name)));
            }
        }
        Ok(ids)
    }

    /// Takes a lock that blocks new specs. `None` if any spec or run directory exists.
    pub fn lock_if_idle(&self) -> Result<Option<File>, Error> {
        self.create()?;
        let lock = files::lock(&self.specs())?;
        Ok(self.ids()?.is_empty().then_some(lock))
    }

    /// What a client mounts and names in `CUDA_MPS_PIPE_DIRECTORY`, once the daemon is ready.
    pub fn pipe_directory(&self, id: &str) -> Result<PathBuf, Error> {
        Ok(self.run_directory(id)?.pipe())
    }

    /// What a client mounts at `/dev/shm`, once the daemon is ready.
    pub fn shm_directory(&self, id: &str) -> Result<PathBuf, Error> {
        Ok(self.run_directory(id)?.shm())
    }

    /// Whether a supervisor is running on this node.
    pub fn is_supervised(&self) -> Result<bool, Error> {
        let path = self.supervisor_lock();
        let file = if_exists(File::open(&path)).map_err(failed_to("open", &path))?;
        match file.map(|file| file.try_lock_shared()) {
            None | Some(Ok(())) => Ok(false),
            Some(Err(TryLockError::WouldBlock)) => Ok(true),
            Some(Err(TryLockError::Error(cause))) => Err(failed_to("lock", &path)(cause)),
        }
    }

    pub(crate) fn create(&self) -> Result<(), Error> {
        files::make_directory(&self.path, TRAVERSE_ONLY)?;
        files::make_directory(&self.run_directories(), TRAVERSE_ONLY)?;
        files::make_directory(&self.specs(), 0o700)
    }

    pub(crate) fn boot_id(&self) -> Result<String, Error> {
        fs::read_to_string(&self.boot_id).map(|id| id.trim().into()).map_err(failed_to("read", &self.boot_id))
    }

    pub(crate) fn spec(&self, id: &str) -> Result<Option<String>, Error> {
        files::read(&self.spec_file(id)?)
    }

    pub(crate) fn run_directory(&self, id: &str) -> Result<RunDirectory, Error> {
        Ok(RunDirectory::at(self.run_directories().join(checked(id)?)))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn supervisor_lock(&self) -> PathBuf {
        self.path.join("supervisor")
    }

    pub(crate) fn specs(&self) -> PathBuf {
        self.path.join("wishes")
    }

    fn run_directories(&self) -> PathBuf {
        self.path.join("run")
    }

    fn spec_file(&self, id: &str) -> Result<PathBuf, Error> {
        Ok(self.specs().join(checked(id)?))
    }
}

fn checked(id: &str) -> Result<&str, Error> {
    let invalid =
        || Error::Invalid(format!("{id:?} is no MPS ID, which has up to 64 letters, digits and dashes"));
    is_name(id).then_some(id).ok_or_else(invalid)
}
