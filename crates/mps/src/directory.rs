//! The half that makes wishes.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::DaemonSpec;
use crate::daemon_spec::{Wish, is_name};
use crate::error::Error;
use crate::files::{self, PASSABLE, failed_to, if_exists};
use crate::place::Place;

const MAX_SOCKET_PATH: usize = 107;
const LONGEST_SOCKET: &str = "control_privileged";

/// Where wishes and the supervisor meet. An ID has up to 64 letters, digits and dashes.
#[derive(Clone, Debug)]
pub struct Directory {
    path: PathBuf,
    boot_id: PathBuf,
}

/// How far a wish has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// There is no such wish.
    Unwanted,
    /// No supervisor is running on this node.
    Unsupervised,
    /// The supervisor has not finished its first attempt.
    Starting,
    /// The daemon runs, with the limits of exactly this wish.
    Ready,
    /// Why it does not, with its own last words. If the wish is sound, the supervisor goes on trying.
    Failed(String),
}

impl Directory {
    /// At an absolute path. The boot ID is read below `proc_root`, which is usually `/proc`.
    pub fn new(path: impl Into<PathBuf>, proc_root: &Path) -> Self {
        Self { path: path.into(), boot_id: proc_root.join("sys/kernel/random/boot_id") }
    }

    /// Asks for a daemon, for this boot. An equal wish changes nothing; another one restarts the daemon,
    /// which ends its clients' work.
    pub fn want(&self, id: &str, daemon: &DaemonSpec) -> Result<(), Error> {
        let socket = self.pipe_directory(id)?.join(LONGEST_SOCKET);
        if socket.as_os_str().len() > MAX_SOCKET_PATH {
            return Err(Error::Invalid(format!(
                "{} is longer than the {MAX_SOCKET_PATH} bytes of a socket's path; use a shorter MPS directory",
                socket.display()
            )));
        }
        let boot_id = self.boot_id()?;
        let text = Wish::text(daemon, &boot_id).map_err(Error::Invalid)?;
        self.create()?;
        let _writing = files::lock(&self.specs())?;
        match self.spec(id)?.map(|earlier| Wish::daemon(&earlier, &boot_id)) {
            Some(Ok(earlier)) if earlier == *daemon => Ok(()),
            _ => files::replace(&self.spec_file(id)?, &text),
        }
    }

    /// What is wished for under this ID in this boot.
    pub fn wanted(&self, id: &str) -> Result<Option<DaemonSpec>, Error> {
        let boot_id = self.boot_id()?;
        Ok(self.spec(id)?.and_then(|spec| Wish::daemon(&spec, &boot_id).ok()))
    }

    /// The state of a wish now. This reads a few small files, and waits for nothing.
    pub fn status(&self, id: &str) -> Result<Status, Error> {
        let Some(spec) = self.spec(id)? else { return Ok(Status::Unwanted) };
        if let Err(reason) = Wish::daemon(&spec, &self.boot_id()?) {
            return Ok(Status::Failed(reason));
        }
        if !self.is_supervised()? {
            return Ok(Status::Unsupervised);
        }
        Ok(match self.place(id)?.outcome_of(&spec)? {
            None => Status::Starting,
            Some(Ok(())) => Status::Ready,
            Some(Err(reason)) => Status::Failed(reason),
        })
    }

    /// Takes a wish back, if there is one. Follow it with [`Self::wait_until_gone`].
    pub fn withdraw(&self, id: &str) -> Result<(), Error> {
        files::remove(&self.spec_file(id)?)
    }

    /// Waits until a withdrawn daemon's processes and directories are gone. It needs no supervisor.
    pub fn wait_until_gone(&self, id: &str, limit: Duration) -> Result<(), Error> {
        let (place, start) = (self.place(id)?, Instant::now());
        loop {
            // Clients may be using the directories of a wish that stands, whether its daemon runs or not.
            if self.spec(id)?.is_some() {
                return Err(Error::Invalid(format!(
                    "the MPS daemon {id} is still wanted; withdraw it first"
                )));
            } else if place.remove_if_abandoned()? {
                return Ok(());
            } else if start.elapsed() >= limit {
                return Err(Error::Lingering(id.into(), limit));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Every ID that is wished for, or of which something is left.
    pub fn ids(&self) -> Result<BTreeSet<String>, Error> {
        let mut ids = BTreeSet::new();
        for path in [self.specs(), self.places()] {
            for entry in
                if_exists(fs::read_dir(&path)).map_err(failed_to("list", &path))?.into_iter().flatten()
            {
                let name = entry.map_err(failed_to("list", &path))?.file_name();
                ids.extend(name.into_string().ok().filter(|name| is_name(name)));
            }
        }
        Ok(ids)
    }

    /// A lock during which no daemon can be wished for. `None` if one is, or has yet to end.
    pub fn lock_if_idle(&self) -> Result<Option<File>, Error> {
        self.create()?;
        let lock = files::lock(&self.specs())?;
        Ok(self.ids()?.is_empty().then_some(lock))
    }

    /// What a client mounts and names in `CUDA_MPS_PIPE_DIRECTORY`, once the daemon is ready.
    pub fn pipe_directory(&self, id: &str) -> Result<PathBuf, Error> {
        Ok(self.place(id)?.pipe())
    }

    /// What a client mounts at `/dev/shm`, once the daemon is ready.
    pub fn shm_directory(&self, id: &str) -> Result<PathBuf, Error> {
        Ok(self.place(id)?.shm())
    }

    /// Whether a supervisor is running on this node.
    pub fn is_supervised(&self) -> Result<bool, Error> {
        let path = self.presence();
        let file = if_exists(File::open(&path)).map_err(failed_to("open", &path))?;
        match file.map(|file| file.try_lock_shared()) {
            None | Some(Ok(())) => Ok(false),
            Some(Err(TryLockError::WouldBlock)) => Ok(true),
            Some(Err(TryLockError::Error(cause))) => Err(failed_to("lock", &path)(cause)),
        }
    }

    pub(crate) fn create(&self) -> Result<(), Error> {
        files::make_directory(&self.path, PASSABLE)?;
        files::make_directory(&self.places(), PASSABLE)?;
        files::make_directory(&self.specs(), 0o700)
    }

    pub(crate) fn boot_id(&self) -> Result<String, Error> {
        fs::read_to_string(&self.boot_id).map(|id| id.trim().into()).map_err(failed_to("read", &self.boot_id))
    }

    pub(crate) fn spec(&self, id: &str) -> Result<Option<String>, Error> {
        files::read(&self.spec_file(id)?)
    }

    pub(crate) fn place(&self, id: &str) -> Result<Place, Error> {
        Ok(Place::at(self.places().join(checked(id)?)))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn presence(&self) -> PathBuf {
        self.path.join("supervisor")
    }

    pub(crate) fn specs(&self) -> PathBuf {
        self.path.join("wishes")
    }

    fn places(&self) -> PathBuf {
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
