//! Chooses between the host's `libcuda` and the image's CUDA forward-compatibility ("compat") libraries.

use std::collections::BTreeMap;
use std::fmt;

use driver_volume::elf::Elf;
use driver_volume::{COMPAT_DIRECTORY, DriverVersion, Entry};
use serde::Deserialize;

use crate::rootfs::Rootfs;
use crate::search_path::{COMPAT_DIRECTORIES, SearchPath};
use crate::volume::Volume;

/// The most compat libraries that are read. NVIDIA's package has about a dozen.
const MAX_LIBRARIES: usize = 64;

/// Which `libcuda` a container gets, and why.
pub(crate) struct Choice {
    /// The compat directory. `None` if the host's libraries are used.
    pub(crate) compat_directory: Option<String>,
    /// Library names, and the paths of their files in that directory.
    pub(crate) compat_libraries: BTreeMap<String, String>,
    explanation: String,
}

impl Choice {
    pub(crate) fn make(rootfs: &Rootfs, volume: &Volume, search: &SearchPath, allow_compat: bool) -> Self {
        let host = &volume.manifest.driver_version;
        // Prefer a compat directory on the image's search path, such as that of conda's cuda-compat.
        let named =
            search.before_cache().filter_map(|path| path.to_str()).filter(|path| path.contains("compat"));
        let mut refusal = None;
        for directory in named.chain(COMPAT_DIRECTORIES) {
            let found = find_compat(rootfs, volume, directory, allow_compat);
            match found.map(|found| {
                found.and_then(|found| check_mounts(rootfs, volume, search, directory).map(|()| found))
            }) {
                None => {}
                Some(Err(reason)) => drop(refusal.get_or_insert(reason)),
                Some(Ok((version, compat_libraries))) => {
                    let explanation = format!(
                        "the image's {version}, which is newer than the host's {host} and runs on it"
                    );
                    return Self { compat_directory: Some(directory.into()), compat_libraries, explanation };
                }
            }
        }
        let reason = refusal.unwrap_or(format!("the image does not have exactly one in {COMPAT_DIRECTORY}"));
        Self {
            compat_directory: None,
            compat_libraries: BTreeMap::new(),
            explanation: format!("the host's {host}; {reason}"),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.explanation)
    }
}

type Compat = (DriverVersion, BTreeMap<String, String>);

/// `None` unless the directory has exactly one `libcuda`. The error says why that library cannot be used.
fn find_compat(
    rootfs: &Rootfs,
    volume: &Volume,
    directory: &str,
    allow_compat: bool,
) -> Option<Result<Compat, String>> {
    let path = |name: &str| format!("{}/{name}", directory.trim_end_matches('/'));
    let mut names = rootfs.root.resolve(directory).and_then(|directory| directory.list()).ok()?;
    names.retain(|name| name.starts_with("lib") && name.contains(".so"));
    names.truncate(4 * MAX_LIBRARIES);
    // Docker and Podman reuse the root filesystem across restarts, so skip the links that an earlier run made
    // into the volume.
    names.retain(|name| rootfs.root.resolve(path(name)).is_ok_and(|file| !volume.holds(rootfs, &file)));
    let is_versioned_cuda =
        |name: &&String| name.strip_prefix("libcuda.so.").is_some_and(|rest| rest.contains('.'));
    let [cuda] = names.iter().filter(is_versioned_cuda).collect::<Vec<_>>()[..] else { return None };

    let read = |name: &str| {
        let file = rootfs.root.resolve(path(name)).and_then(|entry| entry.open()).ok()?;
        Elf::read(file).ok().filter(|elf| elf.machine == Some(volume.manifest.machine))
    };
    let check = || {
        if !allow_compat {
            return Err("only data-centre GPUs and some professional RTX cards can run the image's".into());
        }
        let version =
            DriverVersion::of_library(cuda).ok_or("the image's has no driver version in its name")?;
        let elf = read(cuda).ok_or("the image's is not a library for this machine")?;
        check_versions(&volume.manifest.driver_version, &version, supported_branches(&elf).as_deref())?;

        let mut libraries: BTreeMap<_, _> =
            ["libcuda.so", "libcuda.so.1"].map(|name| (name.into(), path(cuda))).into();
        for (file, elf) in names.iter().take(MAX_LIBRARIES).filter_map(|file| Some((file, read(file)?))) {
            // The image controls the SONAME, which becomes a file name here, so validate it.
            let soname = elf.soname.filter(|soname| soname.starts_with("lib") && !soname.contains('/'));
            for name in soname.into_iter().chain([file.clone()]) {
                libraries.entry(name).or_insert_with(|| path(file));
            }
        }
        Ok((version, libraries))
    };
    Some(check())
}

/// Fails if the pod mounts a `libcuda` that the loader would find first, as on GKE. The hook never changes a
/// pod's mount.
fn check_mounts(rootfs: &Rootfs, volume: &Volume, search: &SearchPath, compat: &str) -> Result<(), String> {
    let compat = rootfs.root.resolve(compat).map_err(|error| error.to_string())?;
    let is_mounted_by_pod = |file: &Entry| {
        !rootfs.is_image(file) && !file.path().starts_with(compat.path()) && !volume.holds(rootfs, file)
    };
    let mut files =
        search.before_cache().filter_map(|path| rootfs.root.resolve(path.join("libcuda.so.1")).ok());
    match files.find(is_mounted_by_pod) {
        Some(file) => {
            Err(format!("the pod mounts {}, which would load in place of the image's", file.path().display()))
        }
        None => Ok(()),
    }
}

/// The driver branches that the library's `.note.cuda.fwd_compatibility` lists.
fn supported_branches(elf: &Elf) -> Option<Vec<u32>> {
    #[derive(Deserialize)]
    struct Note {
        #[serde(alias = "Driver")]
        driver: Vec<u32>,
    }
    let mut notes = elf.notes.iter().filter(|note| note.owner == "NVIDIA Corporation" && note.kind == 0);
    notes.find_map(|note| {
        Some(serde_json::from_slice::<Note>(note.data.split(|byte| *byte == 0).next()?).ok()?.driver)
    })
}

fn check_versions(
    host: &DriverVersion,
    compat: &DriverVersion,
    branches: Option<&[u32]>,
) -> Result<(), String> {
    match branches {
        _ if compat <= host => Err(format!("the image's {compat} is not newer")),
        Some(branches) if !branches.contains(&host.major()) => {
            Err(format!("the image's {compat} does not support branch {}", host.major()))
        }
        None if compat.major() == host.major() => Err(format!("the image's {compat} is of the same branch")),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compat_is_chosen_only_when_newer_and_supported() {
        let listed = Some(&[535, 550, 570, 575][..]);
        for (host, compat, branches, chosen) in [
            ("550.163.01", "575.57.08", listed, true),
            ("575.51.03", "575.57.08", listed, true),
            ("575.57.08", "575.57.08", listed, false),
            ("575.100.01", "575.57.08", listed, false),
            ("545.23.08", "575.57.08", listed, false),
            ("580.95.05", "575.57.08", listed, false),
            ("535.104.05", "550.54.15", None, true),
            ("550.40", "550.54.15", None, false),
            ("570.86.15", "550.54.15", None, false),
        ] {
            let verdict = check_versions(&host.parse().unwrap(), &compat.parse().unwrap(), branches);
            assert_eq!(verdict.is_ok(), chosen, "host {host}, compat {compat}: {verdict:?}");
        }
    }
}
