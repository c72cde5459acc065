//! Where each file of a volume comes from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::elf::Interpreter;
use crate::stamp::Identity;

/// Where each path of the volume comes from.
pub(crate) type Sources = BTreeMap<String, Source>;

#[derive(Debug)]
pub(crate) enum Source {
    /// A file in the root, as it was when it was judged.
    File(PathBuf, Identity),
    /// The same, of a program that names a loader which only the host has.
    Program(PathBuf, Identity, Interpreter),
    Text(String),
    Link(String),
}
