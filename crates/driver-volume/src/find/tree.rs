//! A root that remembers what a search looked at, and what it turned down.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{Rejection, Source};
use crate::{Entry, Root, Stamp};

pub(super) struct Tree {
    pub(super) root: Root,
    location: PathBuf,
    pub(super) stamp: Stamp,
    pub(super) rejections: Vec<Rejection>,
}

impl Tree {
    pub(super) fn new(root: Root, location: &Path, stamp: Stamp) -> Self {
        Self { root, location: location.to_owned(), stamp, rejections: Vec::new() }
    }

    /// Resolves a path and stamps what it led to, or the first name on the way that is absent.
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

    /// A directory's path without links, and its names.
    pub(super) fn list(&mut self, directory: impl AsRef<Path>) -> io::Result<(PathBuf, Vec<String>)> {
        let entry = self.watch(directory)?;
        Ok((entry.path().to_owned(), entry.list()?))
    }

    /// Takes a file into the volume.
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
