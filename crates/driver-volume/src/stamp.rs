//! A cheap way to tell that files have changed.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Changes whenever a file is written or replaced, or a directory gains or loses a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    device: u64,
    inode: u64,
    pub(crate) size: u64,
    changed: (i64, i64),
}

impl From<Metadata> for Identity {
    fn from(metadata: Metadata) -> Self {
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Self { device: metadata.dev(), inode: metadata.ino(), size: metadata.len(), changed }
    }
}

/// A snapshot of some paths' metadata. Checking it costs one `stat` per path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    paths: BTreeMap<PathBuf, Option<Identity>>,
}

impl Stamp {
    /// Records the current metadata of `path`, or its absence, unless the path is already recorded.
    pub fn add(&mut self, path: impl Into<PathBuf>) {
        self.paths.entry(path.into()).or_insert_with_key(|path| identity(path));
    }

    /// Whether every recorded path is unchanged.
    pub fn is_current(&self) -> bool {
        self.paths.iter().all(|(path, before)| identity(path) == *before)
    }
}

fn identity(path: &Path) -> Option<Identity> {
    path.metadata().ok().map(Identity::from)
}
