//! A driver root that records the paths that a search read, and the files that it rejected.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::problems::Rejection;
use super::source::Source;
use crate::{Entry, Root, Stamp};

/// Enough for a chain such as `libz.so`, `libz.so.1`, `libz.so.1.3`, with links to spare.
const MAX_LOCAL_LINKS: usize = 4;

pub(super) struct Tree {
    pub(super) root: Root,
    location: PathBuf,
    /// The directory that [`final_name`](Self::final_name) was last asked about.
    last_directory: Option<(PathBuf, Entry)>,
    pub(super) stamp: Stamp,
    pub(super) rejections: Vec<Rejection>,
}

impl Tree {
    pub(super) fn new(root: Root, location: &Path, stamp: Stamp) -> Self {
        Self { root, location: location.to_owned(), last_directory: None, stamp, rejections: Vec::new() }
    }

    /// Resolves a path, and adds the result to the stamp. For a missing path, adds its first missing
    /// component.
    pub(super) fn watch(&mut self, path: impl AsRef<Path>) -> io::Result<Entry> {
        let found = self.root.resolve(&path);
        let first_absent =
            |step: &Path| Some(self.root.resolve(step.parent()?).ok()?.path().join(step.file_name()?));
        let stamped = match &found {
            Ok(entry) => Some(entry.path().to_owned()),
            Err(_) => path.as_ref().ancestors().find_map(first_absent),
        };
        if let Some(stamped) = stamped {
            self.stamp.add(self.location.join(stamped.strip_prefix("/").unwrap_or(&stamped)));
        }
        found
    }

    /// The file name that `path` resolves to, if every link stays in the same directory. This costs a tenth
    /// of a full resolution, which matters because a host has thousands of libraries.
    pub(super) fn final_name(&mut self, path: &Path) -> Option<String> {
        let (parent, mut name) = (path.parent()?, path.file_name()?.to_str()?.to_owned());
        if self.last_directory.as_ref().is_none_or(|(last, _)| last != parent) {
            self.last_directory = Some((parent.into(), self.root.resolve(parent).ok()?));
        }
        let (_, directory) = self.last_directory.as_ref()?;
        for _ in 0..MAX_LOCAL_LINKS {
            match rustix::fs::readlinkat(directory, &name, Vec::new()) {
                Err(Errno::INVAL) => return Some(name),
                target => name = target.ok()?.into_string().ok().filter(|name| !name.contains('/'))?,
            }
        }
        None
    }

    /// A directory's path without links, and its names.
    pub(super) fn list(&mut self, directory: impl AsRef<Path>) -> io::Result<(PathBuf, Vec<String>)> {
        let entry = self.watch(directory)?;
        Ok((entry.path().to_owned(), entry.list()?))
    }

    /// Records a file as a source for the volume.
    pub(super) fn source(&mut self, entry: &Entry) -> io::Result<Source> {
        self.watch(entry.path())?;
        Ok(Source::File(entry.path().to_owned(), entry.open()?.metadata()?.into()))
    }

    pub(super) fn reject(&mut self, path: impl Into<PathBuf>, reason: impl ToString) {
        let rejection = Rejection::new(path, reason);
        if !self.rejections.contains(&rejection) {
            self.rejections.push(rejection);
        }
    }
}

pub(super) fn describe(error: &io::Error) -> String {
    if error.kind() == ErrorKind::NotFound { "does not exist".into() } else { error.to_string() }
}
