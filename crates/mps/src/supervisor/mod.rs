//! The half that runs the daemons: one thread for each wish, woken when any wish changes.

mod control;
mod keeper;
mod leftovers;
mod nodes;
mod options;
mod running;
mod shared;
mod transcript;

use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::fs::File;
use std::io::Read;
use std::sync::{Arc, mpsc};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use self::keeper::Keeper;
pub use self::options::Options;
use self::shared::Shared;
use crate::Directory;
use crate::error::Error;
use crate::files::{self, failed_to};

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

    let shared = Arc::new(Shared::new(directory.clone(), options));
    let specs = directory.specs();
    let mut events = File::from(inotify::init(CreateFlags::CLOEXEC).map_err(failed_to("watch", &specs))?);
    let changes = WatchFlags::MOVE | WatchFlags::DELETE | WatchFlags::CLOSE_WRITE | WatchFlags::MOVE_SELF;
    loop {
        // Each time, since a watch ends with its directory.
        directory.create()?;
        inotify::add_watch(&events, &specs, changes).map_err(failed_to("watch", &specs))?;
        wake_keepers(&shared)?;
        events.read(&mut [0; 4096]).map(drop).map_err(failed_to("watch", &specs))?;
    }
}

/// Starts a thread for each ID that has none, and wakes every thread.
fn wake_keepers(shared: &Arc<Shared>) -> Result<(), Error> {
    let mut keepers = shared.keepers();
    for id in shared.directory.ids()? {
        if let Entry::Vacant(entry) = keepers.entry(id.clone()) {
            let (waker, wakes) = mpsc::sync_channel(1);
            let keeper = Keeper::new(shared.clone(), &id, waker.clone())?;
            std::thread::Builder::new()
                .spawn(move || keeper.run(&wakes))
                .map_err(failed_to("start a thread for", &shared.directory.specs().join(&id)))?;
            entry.insert(waker);
        }
    }
    // A full channel means that a wake is on its way already.
    keepers.values().for_each(|waker| _ = waker.try_send(()));
    Ok(())
}
