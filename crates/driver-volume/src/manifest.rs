//! A volume's table of contents, which tells a hook what to link.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::elf::Machine;
use crate::{DriverVersion, Root};

const MAX_BYTES: u64 = 1 << 20;

/// Files under this directory belong at the same path in the container, such as `/etc/vulkan/...`.
pub(crate) const FIXED_PATHS: &str = "fixed-paths";

/// The content of a volume's `manifest.json`.
///
/// Hooks of other releases read it, so fields are only ever added, and unknown ones are ignored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    /// The driver's version.
    pub driver_version: DriverVersion,
    /// The machine of the programs and of `lib64`.
    pub machine: Machine,
    /// Every file and link, by its path in the volume.
    pub items: BTreeMap<String, Item>,
}

/// One name in a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Item {
    /// A regular file.
    File {
        /// In bytes.
        size: u64,
    },
    /// A relative symbolic link.
    Link {
        /// What it points to.
        target: String,
    },
}

impl Manifest {
    pub(crate) const FILE_NAME: &str = "manifest.json";

    /// Reads the manifest of the volume at this path.
    pub fn read(volume: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&Root::open(volume)?.read(Self::FILE_NAME, MAX_BYTES)?)?)
    }

    /// The names directly in one of the volume's directories, such as `bin`.
    pub fn names_in<'a>(&'a self, directory: &str) -> impl Iterator<Item = &'a str> {
        self.items
            .keys()
            .filter_map(move |path| path.rsplit_once('/').filter(|(d, _)| *d == directory).map(|p| p.1))
    }

    /// The files that loaders look for at a fixed place: that place, and the path in the volume.
    pub fn fixed_paths(&self) -> impl Iterator<Item = (&str, &str)> {
        self.items.keys().filter_map(|path| Some((path.strip_prefix(FIXED_PATHS)?, path.as_str())))
    }
}
