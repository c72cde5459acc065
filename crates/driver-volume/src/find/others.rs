//! The driver's programs, firmware and loader files.

use std::path::{Path, PathBuf};

use super::places;
use super::source::{Source, Sources};
use super::tree::Tree;
use crate::DriverVersion;
use crate::elf::{Elf, ElfError, Machine};
use crate::manifest::FIXED_PATHS;

const MAX_LOADER_FILE_BYTES: u64 = 64 << 10;

/// The programs that a volume gets. `nvidia-modprobe` stays out, because it is setuid and creates device
/// nodes.
const PROGRAMS: [&str; 7] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];

/// Each loader's directory, and the parent under which a container gets it.
const LOADER_DIRECTORIES: [(&str, &str); 5] = [
    ("vulkan/icd.d", "/etc"),
    ("vulkan/implicit_layer.d", "/etc"),
    ("OpenCL/vendors", "/etc"),
    ("glvnd/egl_vendor.d", "/usr/share"),
    ("egl/egl_external_platform.d", "/usr/share"),
];

pub(super) fn collect(
    tree: &mut Tree,
    extra: &[PathBuf],
    machine: Machine,
    version: &DriverVersion,
    sources: &mut Sources,
) {
    programs(tree, &places::with_extra(extra, places::PROGRAMS), machine, sources);
    firmware(tree, &places::with_extra(extra, places::firmware()), version, sources);
    for parent in places::with_extra(extra, places::LOADER_FILES) {
        loader_files(tree, &parent, sources);
        take(
            tree,
            &parent.join("nvidia/nvoptix.bin"),
            format!("{FIXED_PATHS}/usr/share/nvidia/nvoptix.bin"),
            sources,
        );
    }
}

/// Adds the file at `path` to the volume as `place`, unless the file is absent or the volume already has that
/// path.
fn take(tree: &mut Tree, path: &Path, place: String, sources: &mut Sources) {
    if !sources.contains_key(&place)
        && let Ok(entry) = tree.watch(path)
    {
        match tree.source(&entry) {
            Ok(source) => drop(sources.insert(place, source)),
            Err(error) => tree.reject(path, error),
        }
    }
}

fn programs(tree: &mut Tree, directories: &[PathBuf], machine: Machine, sources: &mut Sources) {
    for directory in directories {
        let Ok((directory, names)) = tree.list(directory) else { continue };
        for name in names.iter().filter(|name| PROGRAMS.contains(&name.as_str())) {
            let (path, place) = (directory.join(name), format!("bin/{name}"));
            let file = tree.watch(&path).and_then(|entry| entry.open());
            match file.map_err(ElfError::from).and_then(Elf::read) {
                Ok(elf) if elf.machine != Some(machine) => tree.reject(path, "is for another machine"),
                _ if sources.contains_key(&place) => {}
                Ok(Elf { interpreter: Some(own), .. }) if is_the_hosts_loader(&own.path, machine) => {
                    take(tree, &path, place.clone(), sources);
                    if let Some(Source::File(origin, identity)) = sources.remove(&place) {
                        sources.insert(place, Source::Program(origin, identity, own));
                    }
                }
                Ok(_) | Err(ElfError::NotElf) => take(tree, &path, place, sources),
                Err(error) => tree.reject(path, error),
            }
        }
    }
}

/// Whether a program's ELF interpreter exists only on the host, as in the Nix store. The standard path must
/// fit in its place.
fn is_the_hosts_loader(path: &str, machine: Machine) -> bool {
    let usual = machine.loader();
    path.len() > usual.len() && Path::new(path).file_name() == Path::new(usual).file_name()
}

fn firmware(tree: &mut Tree, parents: &[PathBuf], version: &DriverVersion, sources: &mut Sources) {
    for parent in parents {
        let Ok((directory, names)) = tree.list(parent.join(format!("nvidia/{version}"))) else { continue };
        for name in names.iter().filter(|name| name.starts_with("gsp") && name.ends_with(".bin")) {
            take(
                tree,
                &directory.join(name),
                format!("{FIXED_PATHS}/lib/firmware/nvidia/{version}/{name}"),
                sources,
            );
        }
    }
}

fn loader_files(tree: &mut Tree, parent: &Path, sources: &mut Sources) {
    for (loader, place) in LOADER_DIRECTORIES {
        let Ok((directory, names)) = tree.list(parent.join(loader)) else { continue };
        for name in names.iter().filter(|name| is_nvidia_loader_file(name)) {
            let path = directory.join(name);
            let bytes = tree.watch(&path).and_then(|entry| entry.read(MAX_LOADER_FILE_BYTES));
            match bytes.and_then(|bytes| String::from_utf8(bytes).map_err(std::io::Error::other)) {
                Ok(text) => {
                    // RPMs ship one file per architecture. Without their directories the files are equal, so
                    // keep one, or the driver would load twice.
                    let (text, place) =
                        (without_host_directories(&text), format!("{FIXED_PATHS}{place}/{loader}/"));
                    let is_twin = |(path, source): (&String, &Source)| {
                        path.starts_with(&place) && matches!(source, Source::Text(t) if *t == text)
                    };
                    if !sources.iter().any(is_twin) {
                        sources.entry(place + name).or_insert(Source::Text(text));
                    }
                }
                Err(error) => tree.reject(path, error),
            }
        }
    }
}

fn is_nvidia_loader_file(name: &str) -> bool {
    name.contains("nvidia") && (name.ends_with(".json") || name.ends_with(".icd"))
}

/// Reduces library paths to file names. RPMs use the host's path, which does not exist in a container.
fn without_host_directories(text: &str) -> String {
    let bare = |part| {
        let file_name = Path::new(part).file_name().and_then(|name| name.to_str()).unwrap_or_default();
        if str::starts_with(part, '/') && file_name.starts_with("lib") { file_name } else { part }
    };
    text.split('"').map(bare).collect::<Vec<_>>().join("\"")
}
