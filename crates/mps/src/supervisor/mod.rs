//! The supervisor: one thread for each daemon, woken when any spec changes.

mod control;
mod leftovers;
mod nodes;
mod options;
mod running;
mod shared;
mod threads;
mod transcript;
mod worker;

use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::fs::File;
use std::io::Read;
use std::sync::{Arc, mpsc};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

pub use self::options::Options;
use self::shared::Shared;
use self::worker::Worker;
use crate::Directory;
use crate::error::Error;
use crate::files::{self, failed_to};

/// Waits until no other supervisor is running, and then runs the requested daemons forever. Exit after an
/// error: the daemons end with this process, and the next supervisor starts them again. A panic in one of
/// the supervisor's threads ends the process.
pub fn supervise(directory: &Directory, options: Options) -> Result<Infallible, Error> {
    if !options.privileged {
        tracing::warn!(
            "not privileged: MPS daemons get plain directories, and no shared memory or nodes of their own"
        );
    }
    directory.create()?;
    let _exclusive = files::lock(directory.path())?;
    // Remove the previous supervisor's reports before clients can see that this one is running.
    for id in directory.ids()? {
        if let Err(error) = directory.run_directory(&id)?.remove_report() {
            tracing::warn!(id, %error, "cannot remove the previous supervisor's report");
        }
    }
    let path = directory.supervisor_lock();
    let _running =
        File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(failed_to("lock", &path))?;

    let shared = Arc::new(Shared::new(directory.clone(), options));
    let specs = directory.specs();
    let mut events = File::from(inotify::init(CreateFlags::CLOEXEC).map_err(failed_to("watch", &specs))?);
    let changes = WatchFlags::MOVE | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE | WatchFlags::MOVE_SELF;
    loop {
        // Add the watch on every pass, because it is lost if the directory is removed.
        directory.create()?;
        inotify::add_watch(&events, &specs, changes).map_err(failed_to("watch", &specs))?;
        wake_workers(&shared)?;
        events.read(&mut [0; 4096]).map(drop).map_err(failed_to("watch", &specs))?;
    }
}

/// Starts a thread for each ID that has none, and wakes every thread.
fn wake_workers(shared: &Arc<Shared>) -> Result<(), Error> {
    let mut workers = shared.workers();
    for id in shared.directory.ids()? {
        if let Entry::Vacant(entry) = workers.entry(id.clone()) {
            let (waker, wakes) = mpsc::sync_channel(1);
            let worker = Worker::new(shared.clone(), &id, waker.clone())?;
            threads::spawn(move || worker.run(&wakes))
                .map_err(failed_to("start a thread for", &shared.directory.specs().join(&id)))?;
            entry.insert(waker);
        }
    }
    // A full channel means that a wake-up is already pending.
    workers.values().for_each(|waker| _ = waker.try_send(()));
    Ok(())
}
