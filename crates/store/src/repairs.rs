//! `repairs/<GPU UUID>.json` has a GPU's recent resets, and what to restore after one that is under way.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use model::repair::Repair;

use crate::envelope::StoredFile;
use crate::error::Error;
use crate::files::list_stems;

#[derive(Clone)]
pub struct Repairs {
    pub(crate) directory: PathBuf,
    /// Only the owning plugin pod writes, but from two tasks.
    pub(crate) writing: Arc<Mutex<()>>,
}

impl Repairs {
    pub fn get(&self, gpu: &str) -> Result<Repair, Error> {
        Ok(self.file(gpu).read()?.unwrap_or_default())
    }

    /// Whether a reset of the GPU has begun, and no scan has seen the restored GPU yet.
    pub fn is_under_way(&self, gpu: &str, driver_load: &str) -> Result<bool, Error> {
        Ok(self.get(gpu)?.restore.is_some_and(|restore| restore.driver_load == driver_load))
    }

    /// Writes the result only if it differs, and returns it.
    pub fn update(&self, gpu: &str, change: impl FnOnce(&mut Repair)) -> Result<Repair, Error> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let before = self.get(gpu)?;
        let mut after = before.clone();
        change(&mut after);
        match after {
            _ if after == before => {}
            _ if after == Repair::default() => self.forget(gpu)?,
            _ => self.file(gpu).write(&after)?,
        }
        Ok(after)
    }

    pub fn forget(&self, gpu: &str) -> Result<(), Error> {
        self.file(gpu).remove()
    }

    /// The UUIDs of the GPUs that have a file.
    pub fn gpus(&self) -> Result<Vec<String>, Error> {
        list_stems(&self.directory)
    }

    fn file(&self, gpu: &str) -> StoredFile<Repair> {
        StoredFile::new(self.directory.join(format!("{gpu}.json")), true)
    }
}
