//! Which libraries are the driver's, and by which names programs ask for them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::places;
use super::problems::Missing;
use super::source::{Source, Sources};
use super::tree::{Tree, describe};
use crate::elf::{Elf, Machine};
use crate::ld_cache::{self, Cache};
use crate::{DriverVersion, Entry};

/// The library whose file name gives the driver's version.
const ANCHOR: &str = "libnvidia-ml.so";

/// Parts of the driver that have a version of their own.
const OWN_VERSIONS: [&str; 3] = ["libnvidia-egl-", "libnvidia-nvvm70.so", "libnvidia-api.so"];

/// Libraries that only `nvidia-settings`, the X server or the container toolkit use.
const HOST_ONLY: [&str; 5] = [
    "libnvidia-gtk2",
    "libnvidia-gtk3",
    "libnvidia-wayland-client",
    "libnvidia-sandboxutils",
    "libglxserver_nvidia",
];

/// Each entry: a library name that libglvnd has too, and the vendor library that supersedes NVIDIA's own
/// copy.
const NEUTRAL_NAMES: [(&str, &str); 4] = [
    ("libGL", "libGLX_nvidia"),
    ("libEGL", "libEGL_nvidia"),
    ("libGLESv1_CM", "libGLESv1_CM_nvidia"),
    ("libGLESv2", "libGLESv2_nvidia"),
];

/// Links that `ldconfig` would not make: the link, and the library that it leads to.
const EXTRA_LINKS: [(&str, &str); 7] = [
    ("libcuda.so", "libcuda"),
    ("libnvidia-ml.so", "libnvidia-ml"),
    ("libnvidia-opticalflow.so", "libnvidia-opticalflow"),
    ("libnvidia-vulkan-producer.so", "libnvidia-vulkan-producer"),
    ("libGLX_indirect.so.0", "libGLX_nvidia"),
    ("gbm/nvidia-drm_gbm.so", "libnvidia-allocator"),
    ("vdpau/libvdpau_nvidia.so.1", "libvdpau_nvidia"),
];

/// A name by which a library can be found.
struct Candidate {
    name: String,
    path: PathBuf,
}

/// Every library name under the root, in order of preference.
pub(super) struct Candidates {
    list: Vec<Candidate>,
    listed: BTreeSet<PathBuf>,
}

/// A library that goes into the volume.
struct Library {
    file_name: String,
    machine: Machine,
    origin: PathBuf,
    elf: Elf,
    aliases: BTreeSet<String>,
}

impl Candidates {
    pub(super) fn gather(tree: &mut Tree, extra: &[PathBuf], machine: Machine) -> Self {
        let mut all = Self { list: Vec::new(), listed: BTreeSet::new() };
        extra.iter().for_each(|directory| all.add_directory(tree, directory));
        places::CACHES.iter().for_each(|cache| all.add_cache(tree, cache));
        places::libraries(machine).iter().for_each(|directory| all.add_directory(tree, directory));
        all
    }

    fn add_cache(&mut self, tree: &mut Tree, path: &str) {
        let bytes = match tree.watch(path).and_then(|entry| entry.read(ld_cache::MAX_BYTES)) {
            Ok(bytes) => bytes,
            Err(error) => return tree.reject(path, describe(&error)),
        };
        let cache = match Cache::parse(&bytes) {
            Ok(cache) => cache,
            Err(damaged) => return tree.reject(path, damaged),
        };
        let entries = cache.libraries().iter().filter_map(|library| {
            Some((std::str::from_utf8(library.name).ok()?, std::str::from_utf8(library.path).ok()?))
        });
        self.add(
            tree,
            path.as_ref(),
            entries.map(|(name, path)| Candidate { name: name.into(), path: path.into() }),
        );
    }

    fn add_directory(&mut self, tree: &mut Tree, path: &Path) {
        match tree.list(path) {
            Ok((directory, names)) if self.listed.insert(directory.clone()) => {
                self.add(
                    tree,
                    path,
                    names.into_iter().map(|name| Candidate { path: directory.join(&name), name }),
                );
            }
            Ok(_) => {}
            Err(error) => tree.reject(path, describe(&error)),
        }
    }

    fn add(&mut self, tree: &mut Tree, place: &Path, candidates: impl Iterator<Item = Candidate>) {
        let before = self.list.len();
        self.list.extend(candidates.filter(|candidate| is_library_name(&candidate.name)));
        if !self.list[before..].iter().any(|candidate| candidate.name.starts_with(ANCHOR)) {
            tree.reject(place, format!("has no {ANCHOR}"));
        }
    }

    /// The version of the first usable NVML. The error holds another version that was found instead of
    /// `wanted`, if any.
    pub(super) fn choose_version(
        &self,
        tree: &mut Tree,
        native: Machine,
        wanted: Option<&DriverVersion>,
    ) -> Result<DriverVersion, Option<DriverVersion>> {
        let mut other_version = None;
        for candidate in self.list.iter().filter(|candidate| candidate.name.starts_with(ANCHOR)) {
            let found = tree.watch(&candidate.path).map_err(|error| describe(&error)).and_then(|entry| {
                let (_, machine) = read_library(&entry)?;
                if machine != native {
                    return Err(format!("is for {machine:?}, not {native:?}"));
                }
                DriverVersion::of_library(entry.name())
                    .ok_or(format!("{} has no driver version in its name", entry.name()))
            });
            match (found, wanted) {
                (Ok(version), Some(wanted)) if version != *wanted => {
                    tree.reject(&candidate.path, format!("is version {version}, not {wanted}"));
                    other_version.get_or_insert(version);
                }
                (Ok(version), _) => return Ok(version),
                (Err(reason), _) => tree.reject(&candidate.path, reason),
            }
        }
        Err(other_version)
    }

    /// Adds the driver's libraries and their links to `sources`, and returns their missing dependencies.
    pub(super) fn collect(
        mut self,
        tree: &mut Tree,
        version: &DriverVersion,
        machine: Machine,
        sources: &mut Sources,
    ) -> Vec<Missing> {
        let mut libraries: Vec<Library> = Vec::new();
        let mut next = 0;
        while let Some(candidate) = self.list.get(next) {
            next += 1;
            if tree.final_name(&candidate.path).is_some_and(|name| !looks_like_the_drivers(&name)) {
                continue;
            }
            let alias = candidate.name.clone();
            let Ok(entry) = tree.root.resolve(&candidate.path) else { continue };
            if let Some(known) = libraries.iter_mut().find(|library| library.origin == entry.path()) {
                known.aliases.insert(alias);
                continue;
            }
            if !looks_like_the_drivers(entry.name()) {
                continue;
            }
            let taken = check_library(&entry, version, machine, &libraries)
                .and_then(|library| Ok((library, tree.source(&entry).map_err(|error| error.to_string())?)));
            match taken {
                Ok((mut library, source)) => {
                    library.aliases.insert(alias);
                    sources.insert(library.path(&library.file_name), source);
                    libraries.push(library);
                    // `ld.so.cache` does not list every driver library, so search this library's directory
                    // too.
                    let rejections = tree.rejections.len();
                    let directory = entry.path().parent().unwrap_or(entry.path());
                    self.add_directory(tree, directory);
                    self.add_directory(tree, &directory.join("vdpau"));
                    tree.rejections.truncate(rejections);
                }
                Err(reason) => tree.reject(entry.path(), reason),
            }
        }
        drop_superseded(&mut libraries, tree, sources);
        libraries.iter().for_each(|library| library.add_links(sources));
        missing(&libraries, machine, sources)
    }
}

impl Library {
    fn stem(&self) -> &str {
        stem(&self.file_name)
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.machine.volume_directory())
    }

    fn add_links(&self, sources: &mut Sources) {
        let own_names =
            self.aliases.iter().chain(&self.elf.soname).map(String::as_str).filter(|n| is_library_name(n));
        let extra_names = EXTRA_LINKS.iter().filter(|(_, stem)| *stem == self.stem()).map(|(link, _)| *link);
        for name in own_names.chain(extra_names) {
            let up = if name.contains('/') { "../" } else { "" };
            sources.entry(self.path(name)).or_insert_with(|| Source::Link(format!("{up}{}", self.file_name)));
        }
    }
}

fn is_library_name(name: &str) -> bool {
    name.starts_with("lib") && name.contains(".so") && !name.contains('/')
}

fn stem(file_name: &str) -> &str {
    file_name.split_once(".so").map_or(file_name, |(stem, _)| stem)
}

/// Any library with a driver version in its name is a candidate, so a new driver release needs no change
/// here.
fn looks_like_the_drivers(file_name: &str) -> bool {
    DriverVersion::of_library(file_name).is_some()
        || OWN_VERSIONS.iter().any(|start| file_name.starts_with(start))
}

fn read_library(entry: &Entry) -> Result<(Elf, Machine), String> {
    match entry.path().parent().and_then(Path::file_name).and_then(|name| name.to_str()) {
        Some("stubs") => return Err("is a stub, only for linking".into()),
        Some("compat") => return Err("belongs to CUDA's forward-compatibility package".into()),
        _ => {}
    }
    let elf =
        Elf::read(entry.open().map_err(|error| error.to_string())?).map_err(|error| error.to_string())?;
    let machine = elf.machine.ok_or("is for another machine")?;
    Ok((elf, machine))
}

fn check_library(
    entry: &Entry,
    version: &DriverVersion,
    native: Machine,
    taken: &[Library],
) -> Result<Library, String> {
    let (file_name, stem) = (entry.name(), stem(entry.name()));
    if let Some(other) = DriverVersion::of_library(file_name).filter(|other| other != version) {
        return Err(format!("is version {other}, not {version}"));
    }
    if HOST_ONLY.contains(&stem) {
        return Err("serves only the host's own tools".into());
    }
    let (elf, machine) = read_library(entry)?;
    if machine != native && Some(machine) != native.companion() {
        return Err(format!("is for {machine:?}, not {native:?}"));
    }
    let is_neutral_name =
        ["libGL", "libEGL"].iter().any(|start| stem.starts_with(start)) && !stem.ends_with("_nvidia");
    let is_nvidias =
        |needed: &String| needed.starts_with("libnvidia-gl") || needed.starts_with("libnvidia-egl");
    if is_neutral_name && !elf.needed.iter().any(is_nvidias) {
        return Err("is a vendor-neutral loader, which belongs to the image".into());
    }
    if stem == "libnvidia-tls" && elf.kernel_abi().is_some_and(|abi| abi != [2, 3, 99]) {
        return Err("has the old TLS ABI".into());
    }
    if let Some(first) = taken.iter().find(|other| other.machine == machine && other.stem() == stem) {
        return Err(format!("{} comes first", first.origin.display()));
    }
    Ok(Library {
        file_name: file_name.into(),
        machine,
        origin: entry.path().into(),
        elf,
        aliases: BTreeSet::new(),
    })
}

/// Drops NVIDIA's own `libEGL` and the like. They would hide the image's libglvnd, which loads
/// `libEGL_nvidia` anyway.
fn drop_superseded(libraries: &mut Vec<Library>, tree: &mut Tree, sources: &mut Sources) {
    let present: Vec<_> =
        libraries.iter().map(|library| (library.machine, library.stem().to_owned())).collect();
    libraries.retain(|library| {
        let vendor =
            NEUTRAL_NAMES.iter().find(|(neutral, _)| *neutral == library.stem()).map(|(_, vendor)| *vendor);
        let Some(vendor) = vendor.filter(|vendor| present.contains(&(library.machine, (*vendor).into())))
        else {
            return true;
        };
        tree.reject(&library.origin, format!("would hide the image's loader, which uses {vendor}"));
        sources.remove(&library.path(&library.file_name));
        false
    });
}

fn missing(libraries: &[Library], machine: Machine, sources: &Sources) -> Vec<Missing> {
    let is_driver_library = |name: &&String| {
        looks_like_the_drivers(name)
            || ["libnvidia-", "libcuda.", "libnvcuvid."].iter().any(|s| name.starts_with(s))
    };
    let cuda =
        Missing { library: format!("{}/libcuda.so.1", machine.volume_directory()), needed_by: "CUDA".into() };
    let linked = libraries.iter().flat_map(|library| {
        let needed = library.elf.needed.iter().filter(is_driver_library);
        needed.map(|name| Missing { library: library.path(name), needed_by: library.file_name.clone() })
    });
    std::iter::once(cuda).chain(linked).filter(|needed| !sources.contains_key(&needed.library)).collect()
}
