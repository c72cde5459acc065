//! Keeps driver libraries of another version from loading, whatever order the loader searches in.
//!
//! Images carry such libraries as a compat package, as stubs, or from `docker commit`. In every directory
//! that a loader is likely to search, they are replaced with links to the libraries that the hook chose.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use driver_volume::elf::{Elf, Machine};
use driver_volume::{DriverVersion, Entry, MOUNT_POINT};

use crate::loader::Library;
use crate::rootfs::{Rootfs, is_same};
use crate::search_path::{COMPAT_DIRECTORIES, NIX_DRIVER_DIRECTORY};
use crate::volume::Volume;
use crate::warnings::Warnings;

/// The loader searches these subdirectories of each directory before the directory itself.
const VARIANTS: [&str; 4] =
    ["glibc-hwcaps/x86-64-v4", "glibc-hwcaps/x86-64-v3", "glibc-hwcaps/x86-64-v2", "tls"];

pub(crate) struct OtherDrivers<'a> {
    rootfs: &'a Rootfs,
    volume: &'a Volume,
    chosen: &'a [Library],
    visited: BTreeSet<PathBuf>,
}

/// Directories that an entry point script may add to the loader's search path after the hook has run.
pub(crate) fn usual_directories(machine: Machine) -> Vec<PathBuf> {
    let own = [format!("{MOUNT_POINT}/lib64"), format!("/usr/lib/{}", machine.triplet())];
    let others = [NIX_DRIVER_DIRECTORY, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
    own.iter().map(String::as_str).chain(COMPAT_DIRECTORIES).chain(others).map(PathBuf::from).collect()
}

impl<'a> OtherDrivers<'a> {
    pub(crate) fn new(rootfs: &'a Rootfs, volume: &'a Volume, chosen: &'a [Library]) -> Self {
        Self { rootfs, volume, chosen, visited: BTreeSet::new() }
    }

    /// Replaces the other drivers' libraries in a directory. The error names the first library that would
    /// still load. `earlier` holds the directories that the loader searches before this one.
    pub(crate) fn replace_in(
        &mut self,
        path: &Path,
        earlier: &[PathBuf],
        warnings: &mut Warnings,
    ) -> Result<(), String> {
        let Some(directory) = self.rootfs.root.resolve(path).ok().filter(Entry::is_directory) else {
            return Ok(());
        };
        if !self.visited.insert(directory.path().into()) || self.volume.holds(self.rootfs, &directory) {
            return Ok(());
        }
        // List only the image's own directories. A mount may be huge or slow, and the hook could remove
        // nothing in it anyway.
        let listed = self.rootfs.is_image(&directory).then(|| directory.list().ok()).flatten();
        let chosen = self.chosen.iter().map(|library| library.name.clone());
        let names = listed.unwrap_or_else(|| {
            BTreeSet::from_iter(chosen.chain(VARIANTS.map(String::from))).into_iter().collect()
        });
        let mut result = Ok(());
        for variant in VARIANTS.iter().filter(|variant| names.iter().any(|name| variant.starts_with(name))) {
            result = result.and(self.replace_in(&directory.path().join(variant), earlier, warnings));
        }
        for name in names.iter().filter(|name| self.may_be_the_drivers(name)) {
            let Err(cause) = self.replace(&directory, name) else { continue };
            let message = format!(
                "{} is not the library of this node's driver {}, and can't be replaced: {cause}",
                path.join(name).display(),
                self.volume.manifest.driver_version
            );
            // Two kinds of name never load here: an unversioned name, as CUDA's stubs have, is for the linker
            // only, and a name with another driver's version is requested only by that driver.
            let is_never_loaded = name.ends_with(".so") || DriverVersion::of_library(name).is_some();
            if is_never_loaded || earlier.iter().any(|directory| self.is_chosen(&directory.join(name))) {
                warnings.0.push(message);
            } else {
                result = result.and(Err(message));
            }
        }
        result
    }

    /// Whether the name may be a driver library. The EGL platform libraries are excluded, because they work
    /// with any driver.
    fn may_be_the_drivers(&self, name: &str) -> bool {
        let has_prefix = ["libnvidia-", "libcudadebugger."].iter().any(|prefix| name.starts_with(prefix));
        let is_chosen = || {
            self.with_stem_of(name)
                .any(|library| library.name == name || DriverVersion::of_library(name).is_some())
        };
        name.starts_with("lib") && !name.starts_with("libnvidia-egl-") && (has_prefix || is_chosen())
    }

    fn with_stem_of(&self, name: &str) -> impl Iterator<Item = &Library> {
        let stem = name.find(".so").map(|end| &name[..end + ".so".len()]);
        self.chosen.iter().filter(move |library| stem.is_some_and(|stem| library.name.starts_with(stem)))
    }

    /// Whether a path leads to one of the chosen libraries.
    fn is_chosen(&self, path: &Path) -> bool {
        let root = &self.rootfs.root;
        root.resolve(path).is_ok_and(|file| {
            self.with_stem_of(file.name())
                .any(|library| root.resolve(&library.path).is_ok_and(|it| is_same(&it, &file)))
        })
    }

    fn replace(&self, directory: &Entry, name: &str) -> io::Result<()> {
        let root = &self.rootfs.root;
        let Ok(file) = root.resolve(directory.path().join(name)) else { return Ok(()) };
        let machine = match file.open().ok().and_then(|file| Elf::read(file).ok()) {
            Some(elf) => elf.machine,
            None => Some(self.volume.manifest.machine),
        };
        let library =
            self.chosen.iter().find(|library| library.name == name && Some(library.machine) == machine);
        let Some(library) = library else {
            // Remove another driver's library. The chosen driver might load it, and `ldconfig` would link to
            // it again.
            let is_of_another = DriverVersion::of_library(file.name())
                .is_some_and(|version| version != self.volume.manifest.driver_version);
            let must_go = is_of_another
                && machine == Some(self.volume.manifest.machine)
                && !self.is_chosen(file.path());
            return if must_go { self.rootfs.directory(directory.path())?.remove(name) } else { Ok(()) };
        };
        let wanted = root.resolve(&library.path).ok();
        if wanted.as_ref().is_some_and(|wanted| is_same(wanted, &file)) {
            return Ok(());
        }
        let replaced =
            self.rootfs.directory(directory.path()).and_then(|place| place.link(name, &library.path));
        replaced
            .or_else(|cause| if wanted.is_some_and(|it| is_copy(&it, &file)) { Ok(()) } else { Err(cause) })
    }
}

/// Whether `file` is the same library as `wanted`, as when a pod mounts the host's own driver files.
fn is_copy(wanted: &Entry, file: &Entry) -> bool {
    match [wanted, file].map(|entry| DriverVersion::of_library(entry.name())) {
        [Some(wanted), Some(found)] => wanted == found,
        _ => has_same_content(wanted, file).unwrap_or(false),
    }
}

fn has_same_content(one: &Entry, other: &Entry) -> io::Result<bool> {
    const BLOCK_BYTES: u64 = 1 << 20;
    let files = [one.open()?, other.open()?];
    loop {
        let mut blocks = [Vec::new(), Vec::new()];
        for (file, block) in files.iter().zip(&mut blocks) {
            file.take(BLOCK_BYTES).read_to_end(block)?;
        }
        if blocks[0] != blocks[1] || blocks[0].is_empty() {
            return Ok(blocks[0] == blocks[1]);
        }
    }
}
