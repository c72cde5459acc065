//! The settings and the steps of a search.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::driver::Driver;
use super::not_found::NotFound;
use super::platform::Unsupported;
use super::problems::Rejection;
use super::tree::Tree;
use super::{expected, libraries, others, places};
use crate::elf::Machine;
use crate::{DriverVersion, Root, Stamp};

/// The settings of a search for a driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Search {
    /// The directory that is `/` to the driver's files and links.
    pub root: PathBuf,
    /// Accept only this version, such as the loaded kernel module's. If `None`, the first usable version is
    /// taken.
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

    /// The directories inside the root in which installs keep the driver's libraries, with the extra ones first.
    pub fn library_directories(&self) -> Vec<PathBuf> {
        [self.extra_directories.clone(), super::places::libraries(self.machine)].concat()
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

        let candidates = libraries::Candidates::gather(&mut tree, &self.extra_directories, self.machine);
        let found = candidates.choose_version(&mut tree, self.machine, self.version.as_ref());
        let version = match (found, Unsupported::of(&mut tree)) {
            // A Tegra board may have a discrete GPU with the standard driver. Under WSL, the standard
            // driver's files do not work.
            (Ok(version), None | Some(Unsupported::Jetson)) => version,
            (found, unsupported) => {
                return Err(not_found(tree.rejections, found.err().flatten(), unsupported, tree.stamp));
            }
        };
        tree.rejections.clear();
        let mut sources = BTreeMap::new();
        let mut missing = candidates.collect(&mut tree, &version, self.machine, &mut sources);
        others::collect(&mut tree, &self.extra_directories, self.machine, &version, &mut sources);
        missing.extend(expected::missing(&sources));
        let Tree { root, rejections, stamp, .. } = tree;
        Ok(Driver {
            root,
            version,
            machine: self.machine,
            sources,
            program_directories: places::with_extra(&self.extra_directories, places::PROGRAMS),
            missing,
            left_out: rejections,
            stamp,
        })
    }
}
