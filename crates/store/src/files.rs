//! File operations that name their path when they fail.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::error::{Error, at};

/// The extension of a file that is still being written.
pub const STAGING: &str = "new";

/// Replaces a file atomically. Only one writer may replace a given file at a time.
pub fn replace(path: &Path, content: &[u8], durably: bool) -> io::Result<()> {
    let staging = path.with_extension(STAGING);
    let write = || {
        let mut file = File::create(&staging)?;
        file.write_all(content)?;
        if !durably {
            return fs::rename(&staging, path);
        }
        file.sync_all().and_then(|()| fs::rename(&staging, path)).and_then(|()| sync_parent(path))
    };
    write().inspect_err(|_| drop(fs::remove_file(&staging)))
}

pub fn list(directory: &Path) -> Result<Vec<String>, Error> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(directory).and_then(|entries| entries.map(name).collect()).map_err(at(directory))
}

/// The names of a directory's JSON files, without their extension.
pub fn list_stems(directory: &Path) -> Result<Vec<String>, Error> {
    Ok(list(directory)?.iter().filter_map(|name| name.strip_suffix(".json")).map(String::from).collect())
}

/// For the listing of a directory that is made only when it is needed.
pub fn empty_if_missing(listed: Result<Vec<String>, Error>) -> Result<Vec<String>, Error> {
    match listed {
        Err(Error::Io(_, cause)) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        other => other,
    }
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

pub fn remove(path: &Path) -> Result<(), Error> {
    unless_missing(path, fs::remove_file(path))
}

pub fn remove_tree(path: &Path) -> Result<(), Error> {
    unless_missing(path, fs::remove_dir_all(path))
}

fn unless_missing(path: &Path, removal: io::Result<()>) -> Result<(), Error> {
    match removal {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::Io(path.into(), error)),
        _ => Ok(()),
    }
}
