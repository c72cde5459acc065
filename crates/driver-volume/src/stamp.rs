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

/// How some paths looked at one time. Checking costs one `stat` for each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    paths: BTreeMap<PathBuf, Option<Identity>>,
}

impl Stamp {
    /// Notes how `path` looks now, or that it is absent, unless it is noted already.
    pub fn add(&mut self, path: impl Into<PathBuf>) {
        self.paths.entry(path.into()).or_insert_with_key(|path| identity(path));
    }

    /// Whether every path still looks the same.
    pub fn is_current(&self) -> bool {
        self.paths.iter().all(|(path, before)| identity(path) == *before)
    }
}

fn identity(path: &Path) -> Option<Identity> {
    path.metadata().ok().map(Identity::from)
}
