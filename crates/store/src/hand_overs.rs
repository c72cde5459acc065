//! Which GPUs must be checked before their next pod, and what the checks have found.
//!
//! ```text
//! hand-over/<GPU UUID>/<claim UID>  the claim has left the GPU, and no check has followed
//! hand-over/<GPU UUID>.json         the GPU's memory levels and leftovers
//! ```

use std::fs::{self, File};
use std::path::PathBuf;

use model::hand_over::HandOver;
use tokio::sync::watch;

use crate::envelope::StoredFile;
use crate::error::{Error, at};
use crate::files::{empty_if_missing, list, remove};

#[derive(Clone)]
pub struct HandOvers {
    pub(crate) directory: PathBuf,
    pub(crate) changed: watch::Sender<()>,
}

impl HandOvers {
    pub fn add_release(&self, gpu: &str, uid: &str) -> Result<(), Error> {
        let directory = self.directory.join(gpu);
        let added = fs::create_dir_all(&directory).and_then(|()| File::create(directory.join(uid)));
        self.changed.send_replace(());
        added.map(drop).map_err(at(&directory))
    }

    /// The UIDs of the claims that have left the GPU since its last check.
    pub fn releases(&self, gpu: &str) -> Result<Vec<String>, Error> {
        empty_if_missing(list(&self.directory.join(gpu)))
    }

    pub fn remove_release(&self, gpu: &str, uid: &str) -> Result<(), Error> {
        remove(&self.directory.join(gpu).join(uid))
    }

    /// Returns `None` if the file is unreadable, so that the GPU must be checked again.
    pub fn get(&self, gpu: &str, driver_load: &str) -> Option<HandOver> {
        let stored = self.file(gpu).read().ok()?.filter(|stored| stored.driver_load == driver_load);
        Some(stored.unwrap_or_else(|| HandOver { driver_load: driver_load.into(), ..Default::default() }))
    }

    /// The caller holds the GPU's lock.
    pub fn set(&self, gpu: &str, state: &HandOver) -> Result<(), Error> {
        self.file(gpu).write(state).map(|()| self.changed.send_replace(()))
    }

    /// Forgets every finding and every release, for a plugin that has the checks turned off.
    pub fn clear(&self) -> Result<(), Error> {
        fs::remove_dir_all(&self.directory)
            .and_then(|()| fs::create_dir(&self.directory))
            .map_err(at(&self.directory))
    }

    /// Tells at once of the changes that this process makes.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn file(&self, gpu: &str) -> StoredFile<HandOver> {
        StoredFile::new(self.directory.join(format!("{gpu}.json")), false)
    }
}
