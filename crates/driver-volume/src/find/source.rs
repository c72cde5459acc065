//! Where each file of a volume comes from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::elf::Interpreter;
use crate::stamp::Identity;

/// Where each path of the volume comes from.
pub(crate) type Sources = BTreeMap<String, Source>;

#[derive(Debug)]
pub(crate) enum Source {
    /// A file in the root, with its identity at the time of the search.
    File(PathBuf, Identity),
    /// Like `File`, for a program whose ELF interpreter exists only on the host. The copy gets the standard
    /// interpreter.
    Program(PathBuf, Identity, Interpreter),
    Text(String),
    Link(String),
}
