//! The store's errors.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {0}: {1}")]
    Io(PathBuf, io::Error),
    #[error("cannot read the record {0}: {1}")]
    Record(PathBuf, Unreadable),
    #[error("{device} is held by claim {holder}; it is free when that claim's pods are gone")]
    Held { device: String, holder: String, holder_uid: String },
    #[error("the claim with UID {0} may share it, and its record can't be read: {1}")]
    UnknownHolder(String, String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error(
        "it has format {found}, and this release reads up to {known}; run the later release that wrote it"
    )]
    Newer { found: u32, known: u32 },
}

pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io(path.into(), cause)
}
