//! `restored/<GPU UUID>` changes whenever the GPU has been restored after a reset. It tells the other plugin pod of a
//! rollout that its scan of that GPU is out of date.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::files::list;

#[derive(Clone)]
pub struct Restores {
    pub(crate) directory: PathBuf,
}

impl Restores {
    /// A failed write must not keep the GPU withdrawn, and the other pod scans again within seconds anyway.
    pub fn note(&self, gpu: &str) {
        let _ = fs::write(self.directory.join(gpu), format!("{:?}", SystemTime::now()));
    }

    /// Returns a value that changes whenever any process calls [`Self::note`] for this GPU.
    pub fn latest(&self, gpu: &str) -> Option<Vec<u8>> {
        fs::read(self.directory.join(gpu)).ok()
    }

    /// [`Self::latest`] for each GPU that has a value.
    pub fn all(&self) -> BTreeMap<String, Vec<u8>> {
        let gpus = list(&self.directory).unwrap_or_default().into_iter();
        gpus.filter_map(|gpu| self.latest(&gpu).map(|value| (gpu, value))).collect()
    }
}
