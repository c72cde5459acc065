//! The half that runs the daemons: one thread for each wish, woken when any wish changes.

mod control;
mod keeper;
mod leftovers;
mod nodes;
mod running;
mod transcript;

use std::collections::btree_map::{BTreeMap, Entry};
use std::convert::Infallible;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use self::keeper::Keeper;
use crate::files::{self, failed_to};
use crate::{Directory, Error};

/// How a supervisor works.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whether it mounts and makes device nodes; by default, if it is root. Otherwise the directories are
    /// plain ones, which real clients can't use.
    pub privileged: bool,
    /// Where it makes the nodes of `/dev`.
    pub dev: PathBuf,
    /// How often a daemon is asked whether it is well.
    pub probe_every: Duration,
    /// How long a daemon has for any answer.
    pub answer_within: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            privileged: rustix::process::geteuid().is_root(),
            dev: "/dev".into(),
            probe_every: Duration::from_secs(15),
            answer_within: Duration::from_secs(10),
        }
    }
}

/// What the threads share.
struct Supervisor {
    directory: Directory,
    options: Options,
    /// How to wake the keeper of each ID.
    keepers: Mutex<BTreeMap<String, SyncSender<()>>>,
}

/// Follows the wishes for good, once no other supervisor does. After an error, exit: the daemons end with
/// this process, and the next supervisor starts them again.
pub fn supervise(directory: &Directory, options: Options) -> Result<Infallible, Error> {
    if !options.privileged {
        tracing::warn!(
            "not privileged: MPS daemons get plain directories, and no shared memory or nodes of their own"
        );
    }
    directory.create()?;
    let _turn = files::lock(directory.path())?;
    // An earlier supervisor's reports must be gone before anyone sees that this one runs.
    for id in directory.ids()? {
        if let Err(error) = directory.place(&id)?.retract_report() {
            tracing::warn!(id, %error, "an old report stays");
        }
    }
    let path = directory.presence();
    let _presence =
        File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(failed_to("lock", &path))?;

    let supervisor =
        Arc::new(Supervisor { directory: directory.clone(), options, keepers: Mutex::default() });
    let specs = directory.specs();
    let mut events = File::from(inotify::init(CreateFlags::CLOEXEC).map_err(failed_to("watch", &specs))?);
    let changes = WatchFlags::MOVE | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE | WatchFlags::MOVE_SELF;
    loop {
        // Each time, since a watch ends with its directory.
        directory.create()?;
        inotify::add_watch(&events, &specs, changes).map_err(failed_to("watch", &specs))?;
        supervisor.wake_keepers()?;
        events.read(&mut [0; 4096]).map(drop).map_err(failed_to("watch", &specs))?;
    }
}

impl Supervisor {
    fn keepers(&self) -> MutexGuard<'_, BTreeMap<String, SyncSender<()>>> {
        self.keepers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake_keepers(self: &Arc<Self>) -> Result<(), Error> {
        let mut keepers = self.keepers();
        for id in self.directory.ids()? {
            if let Entry::Vacant(entry) = keepers.entry(id.clone()) {
                let (waker, wakes) = mpsc::sync_channel(1);
                let keeper = Keeper::new(self.clone(), &id, waker.clone())?;
                std::thread::Builder::new()
                    .spawn(move || keeper.run(&wakes))
                    .map_err(failed_to("start a thread for", &self.directory.specs().join(&id)))?;
                entry.insert(waker);
            }
        }
        // A full channel means that a wake is on its way already.
        keepers.values().for_each(|waker| _ = waker.try_send(()));
        Ok(())
    }

    /// Lets a keeper go, unless its wish is back. Under the lock, so that no wish is left without one.
    fn retire(&self, id: &str) -> bool {
        let mut keepers = self.keepers();
        matches!(self.directory.spec(id), Ok(None)) && keepers.remove(id).is_some()
    }
}
