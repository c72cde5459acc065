//! The host's `libcuda`, or the newer one that an image carries for older drivers.

use std::collections::BTreeMap;
use std::fmt;

use driver_volume::elf::Elf;
use driver_volume::{COMPAT_DIRECTORY, DriverVersion, Manifest};
use serde::Deserialize;

use crate::rootfs::Rootfs;

/// NVIDIA's package has about a dozen.
const MAX_LIBRARIES: usize = 64;

/// Which `libcuda` a container gets, and why.
pub(crate) struct Choice {
    /// Library names and their files in the compat directory. Empty if the host's are used.
    pub(crate) compat_libraries: BTreeMap<String, String>,
    explanation: String,
}

impl Choice {
    pub(crate) fn make(rootfs: &Rootfs, volume: &Manifest, allow_compat: bool) -> Self {
        let host = &volume.driver_version;
        match find_compat(rootfs, volume, allow_compat) {
            Ok((version, compat_libraries)) => Self {
                compat_libraries,
                explanation: format!(
                    "the image's {version}, which is newer than the host's {host} and runs on it"
                ),
            },
            Err(reason) => Self {
                compat_libraries: BTreeMap::new(),
                explanation: format!("the host's {host}; {reason}"),
            },
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.explanation)
    }
}

fn find_compat(
    rootfs: &Rootfs,
    volume: &Manifest,
    allow_compat: bool,
) -> Result<(DriverVersion, BTreeMap<String, String>), String> {
    let mut names =
        rootfs.root.resolve(COMPAT_DIRECTORY).and_then(|directory| directory.list()).unwrap_or_default();
    names.retain(|name| name.starts_with("lib") && name.contains(".so"));
    let is_versioned_cuda =
        |name: &&String| name.strip_prefix("libcuda.so.").is_some_and(|rest| rest.contains('.'));
    let [cuda] = names.iter().filter(is_versioned_cuda).collect::<Vec<_>>()[..] else {
        return Err(format!("the image does not have exactly one in {COMPAT_DIRECTORY}"));
    };
    if !allow_compat {
        return Err("only data-centre GPUs can run the image's".into());
    }
    let read = |name: &str| {
        let file =
            rootfs.root.resolve(format!("{COMPAT_DIRECTORY}/{name}")).and_then(|entry| entry.open()).ok()?;
        Elf::read(file).ok().filter(|elf| elf.machine == Some(volume.machine))
    };
    let version = DriverVersion::of_library(cuda).ok_or("the image's has no driver version in its name")?;
    let elf = read(cuda).ok_or("the image's is not a library for this machine")?;
    check_versions(&volume.driver_version, &version, supported_branches(&elf).as_deref())?;

    let mut libraries: BTreeMap<_, _> =
        ["libcuda.so", "libcuda.so.1"].map(|name| (name.into(), cuda.clone())).into();
    for (file, elf) in names.iter().take(MAX_LIBRARIES).filter_map(|file| Some((file, read(file)?))) {
        // A SONAME is the image's text, and becomes a file name.
        let soname = elf.soname.filter(|soname| soname.starts_with("lib") && !soname.contains('/'));
        for name in soname.into_iter().chain([file.clone()]) {
            libraries.entry(name).or_insert_with(|| file.clone());
        }
    }
    Ok((version, libraries))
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
