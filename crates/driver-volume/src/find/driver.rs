//! The result of a successful search.

use std::path::{Path, PathBuf};

use super::problems::{Missing, Rejection};
use super::source::{Source, Sources};
use crate::elf::Machine;
use crate::{DriverVersion, Item, Manifest, Root, Stamp};

/// A driver's user space, found but not yet copied.
#[derive(Debug)]
pub struct Driver {
    pub(crate) root: Root,
    pub(super) version: DriverVersion,
    pub(crate) machine: Machine,
    pub(crate) sources: Sources,
    pub(super) program_directories: Vec<PathBuf>,
    pub(super) missing: Vec<Missing>,
    pub(super) left_out: Vec<Rejection>,
    pub(super) stamp: Stamp,
}

impl Driver {
    /// The driver's version.
    pub fn version(&self) -> &DriverVersion {
        &self.version
    }

    /// The parts of the driver that are needed or expected, but were not found.
    pub fn missing(&self) -> &[Missing] {
        &self.missing
    }

    /// Files that look like the driver's, but stay out of the volume.
    pub fn left_out(&self) -> &[Rejection] {
        &self.left_out
    }

    /// A stamp that stops being current when a new search could give another result.
    pub fn stamp(&self) -> &Stamp {
        &self.stamp
    }

    /// The file in the root from which a path of the volume, such as `bin/nvidia-smi`, is copied.
    pub fn source_of(&self, path_in_volume: &str) -> Option<&Path> {
        match self.sources.get(path_in_volume)? {
            Source::File(path, _) | Source::Program(path, ..) => Some(path),
            // Every link leads to a file directly in `lib` or `lib64`.
            Source::Link(target) => self.source_of(&format!(
                "{}/{}",
                path_in_volume.split('/').next()?,
                target.trim_start_matches("../")
            )),
            Source::Text(_) => None,
        }
    }

    /// The manifest that a volume of this driver has.
    pub fn manifest(&self) -> Manifest {
        let item = |source: &Source| match source {
            Source::File(_, identity) | Source::Program(_, identity, _) => Item::File { size: identity.size },
            Source::Text(text) => Item::File { size: text.len() as u64 },
            Source::Link(target) => Item::Link { target: target.clone() },
        };
        let items = self.sources.iter().map(|(name, source)| (name.clone(), item(source))).collect();
        Manifest { driver_version: self.version().clone(), machine: self.machine, items }
    }

    /// Finds a program that stays out of the volume, such as `nvidia-modprobe`, and returns its path inside
    /// the root.
    pub fn host_program(&self, name: &str) -> Option<PathBuf> {
        let paths = self.program_directories.iter().map(|directory| directory.join(name));
        paths.filter_map(|path| self.root.resolve(path).ok()).map(|entry| entry.path().to_owned()).next()
    }
}
