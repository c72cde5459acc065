//! Finds a driver's files under a root, and decides what a volume of it holds.

mod expected;
mod libraries;
mod others;
mod places;
mod platform;
mod tree;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::elf::{Interpreter, Machine};
use crate::stamp::Identity;
use crate::{DriverVersion, Root, Stamp};
pub use platform::Unsupported;
use tree::Tree;

/// Where and what to look for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Search {
    /// The directory that is `/` to the driver's files and links.
    pub root: PathBuf,
    /// Take only this version, such as the loaded module's. Otherwise, the one that the loader would.
    pub version: Option<DriverVersion>,
    /// The machine of the programs and 64-bit libraries.
    pub machine: Machine,
    /// Directories inside the root to search before the known ones, for every kind of file.
    pub extra_directories: Vec<PathBuf>,
}

impl Search {
    /// A search for any driver for this machine.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), version: None, machine: Machine::NATIVE, extra_directories: Vec::new() }
    }

    fn before(&self, known: impl IntoIterator<Item = impl Into<PathBuf>>) -> Vec<PathBuf> {
        self.extra_directories.iter().cloned().chain(known.into_iter().map(Into::into)).collect()
    }

    /// Finds the driver, reading only directories, ELF headers and small loader files.
    pub fn find(&self) -> Result<Driver, Box<NotFound>> {
        let not_found = |tried, other_version, unsupported, stamp| {
            Box::new(NotFound {
                root: self.root.clone(),
                wanted: self.version.clone(),
                other_version,
                unsupported,
                tried,
                stamp,
            })
        };
        let mut stamp = Stamp::default();
        stamp.add(&self.root);
        let mut tree = match Root::open(&self.root) {
            Ok(root) => Tree::new(root, &self.root, stamp),
            Err(error) => return Err(not_found(vec![Rejection::new("/", error)], None, None, stamp)),
        };

        let candidates = libraries::Candidates::gather(&mut tree, self);
        let version = match (candidates.choose_version(&mut tree, self), Unsupported::of(&mut tree)) {
            // A Tegra board may have a discrete card with the usual driver. Under WSL those files are of no use.
            (Ok(version), None | Some(Unsupported::Jetson)) => version,
            (found, unsupported) => {
                return Err(not_found(tree.rejections, found.err().flatten(), unsupported, tree.stamp));
            }
        };
        tree.rejections.clear();
        let mut sources = BTreeMap::new();
        let mut missing = candidates.collect(&mut tree, &version, self.machine, &mut sources);
        others::collect(&mut tree, self, &version, &mut sources);
        missing.extend(expected::missing(&sources));
        let Tree { root, rejections, stamp, .. } = tree;
        Ok(Driver {
            root,
            version,
            machine: self.machine,
            sources,
            program_directories: self.before(places::PROGRAMS),
            missing,
            left_out: rejections,
            stamp,
        })
    }
}

/// A driver's user space, found but not yet copied.
#[derive(Debug)]
pub struct Driver {
    pub(crate) root: Root,
    version: DriverVersion,
    pub(crate) machine: Machine,
    pub(crate) sources: Sources,
    program_directories: Vec<PathBuf>,
    missing: Vec<Missing>,
    left_out: Vec<Rejection>,
    stamp: Stamp,
}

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

impl Driver {
    /// Its version.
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

    /// Goes stale when another search could give another result.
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

    /// A program that is the host's alone, such as `nvidia-modprobe`: its path inside the root.
    pub fn host_program(&self, name: &str) -> Option<PathBuf> {
        let paths = self.program_directories.iter().map(|directory| directory.join(name));
        paths.filter_map(|path| self.root.resolve(path).ok()).map(|entry| entry.path().to_owned()).next()
    }
}

/// A library, program or loader file that the driver needs and lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Missing {
    /// Where the volume would have it, such as `lib64/libnvidia-glsi.so.580.95.05`.
    pub library: String,
    /// What needs it.
    pub needed_by: String,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} needs {}, which the driver lacks: install the package that has it",
            self.needed_by, self.library
        )
    }
}

/// A place or file that gave nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// Inside the root.
    pub path: PathBuf,
    /// Why not.
    pub reason: String,
}

impl Rejection {
    fn new(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self { path: path.into(), reason: reason.to_string() }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.reason)
    }
}

/// There is no such driver under the root.
#[derive(Debug, thiserror::Error)]
pub struct NotFound {
    /// The root.
    pub root: PathBuf,
    /// The version that was asked for.
    pub wanted: Option<DriverVersion>,
    /// Another version that is there instead.
    pub other_version: Option<DriverVersion>,
    /// Why no other search would find one either.
    pub unsupported: Option<Unsupported>,
    /// Each place that was tried.
    pub tried: Vec<Rejection>,
    /// Goes stale when another search could succeed.
    pub stamp: Stamp,
}

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(host) = self.unsupported {
            return host.fmt(f);
        }
        let version = self.wanted.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        write!(f, "no NVIDIA driver{version} under {}. Tried:", self.root.display())?;
        self.tried.iter().try_for_each(|rejection| write!(f, "\n  {rejection}"))
    }
}
