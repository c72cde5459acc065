//! What is left of a claim whose record is damaged.

use std::fs;

use super::ledger::{at, list, read_record};
use super::{HeldDevice, Ledger, Record, StateError};

/// How many damaged records are kept for a person to look at.
const KEPT: usize = 16;

impl Ledger {
    /// The record's copy in the index. Without one, a record that holds all of each GPU that the index names.
    pub(super) fn salvage(&self, uid: &str) -> Result<Record, StateError> {
        let mut gpus = self.indexed_gpus()?;
        gpus.retain(|gpu| self.holders_of(gpu).join(uid).exists());
        let copy = gpus.iter().find_map(|gpu| read_record(&self.holders_of(gpu).join(uid), uid).ok()?);
        let whole = |uuid| HeldDevice { uuid, ..Default::default() };
        Ok(copy.unwrap_or_else(|| Record::salvaged(uid, gpus.into_iter().map(whole).collect())))
    }

    /// Gives the damaged file a second name in `damaged`, which takes no space, and returns that.
    pub(super) fn set_aside(&self, uid: &str) -> Result<std::path::PathBuf, StateError> {
        let directory = self.directory.join("damaged");
        let mut kept: Vec<_> = list(&directory)?.into_iter().map(|name| directory.join(name)).collect();
        kept.sort_by_cached_key(|path| {
            std::cmp::Reverse(path.metadata().and_then(|file| file.modified()).ok())
        });
        let place = directory.join(format!("{uid}.json"));
        kept.iter().skip(KEPT - 1).chain([&place]).for_each(|path| drop(fs::remove_file(path)));
        fs::hard_link(self.record_path(uid), &place).map_err(at(&place))?;
        Ok(place)
    }
}
