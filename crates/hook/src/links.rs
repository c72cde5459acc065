//! Links from the image's standard directories into the volume, for files that are not found through
//! `ld.so.cache`.

use std::io;
use std::path::Path;

use crate::loader::Library;
use crate::rootfs::{Directory, Rootfs, is_same};
use crate::search_path::NIX_DRIVER_DIRECTORY;
use crate::volume::Volume;
use crate::warnings::Warnings;

/// Run-time compilers link against these libraries, and a linker does not read `ld.so.cache`.
const FOR_THE_LINKER: [&str; 4] = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"];

/// GBM and VDPAU look for their back ends beside the image's own libraries.
const BACK_ENDS: [&str; 2] = ["gbm", "vdpau"];

/// Links the files that programs search for only in the image's system library directory.
pub(crate) fn system_libraries(rootfs: &Rootfs, volume: &Volume, all: &[Library], warnings: &mut Warnings) {
    let system = system_library_directory(rootfs, volume);
    let links = native(volume, all).filter(|(name, _)| FOR_THE_LINKER.contains(name));
    warnings.note(format_args!("link libraries into {system}"), link_all(rootfs, &system, links));

    for back_end in BACK_ENDS {
        let (from, to) = (format!("lib64/{back_end}"), format!("{system}/{back_end}"));
        let links =
            volume.manifest.names_in(&from).map(|name| (name, format!("{}/{from}/{name}", volume.path)));
        warnings.note(format_args!("link a back end into {to}"), link_all(rootfs, &to, links));
    }
}

/// Links every native library into `directory`, for a loader that does not read `ld.so.cache`.
pub(crate) fn every_library(
    rootfs: &Rootfs,
    volume: &Volume,
    all: &[Library],
    directory: &Path,
) -> io::Result<()> {
    link_libraries(rootfs, &rootfs.directory(directory)?, native(volume, all))
}

/// Links Nix's driver directory to the volume. If the image has that directory, links each library into it
/// instead.
pub(crate) fn nix_driver_directory(rootfs: &Rootfs, volume: &Volume, all: &[Library]) -> io::Result<()> {
    let path = Path::new(NIX_DRIVER_DIRECTORY);
    match rootfs.root.resolve(path) {
        Ok(directory) if volume.holds(rootfs, &directory) => Ok(()),
        Ok(_) => link_libraries(rootfs, &rootfs.directory_or_tmpfs(path)?, native(volume, all)),
        Err(_) => {
            let parent = rootfs.directory_or_tmpfs(path.parent().unwrap_or(path))?;
            parent.link(path.file_name().unwrap_or_default(), &format!("{}/lib64", volume.path))
        }
    }
}

/// Skips names that already resolve to their target. In the compat directory, such a link would replace its
/// own target.
fn link_libraries<'a>(
    rootfs: &Rootfs,
    directory: &Directory,
    links: impl Iterator<Item = (&'a str, String)>,
) -> io::Result<()> {
    let file = |path: &Path| rootfs.root.resolve(path).ok();
    let is_in_place = |(name, target): &(&str, String)| {
        let present = file(&directory.entry().path().join(name));
        present.is_some_and(|present| file(target.as_ref()).is_some_and(|target| is_same(&present, &target)))
    };
    link_into(directory, links.filter(|link| !is_in_place(link)))
}

fn native<'a>(volume: &'a Volume, all: &'a [Library]) -> impl Iterator<Item = (&'a str, String)> {
    let native = all.iter().filter(|library| library.machine == volume.manifest.machine);
    native.map(|library| (library.name.as_str(), library.path.clone()))
}

/// Links the programs into one directory on the container's `PATH`. The variable is not changed.
pub(crate) fn programs(rootfs: &Rootfs, volume: &Volume, search_path: &str, warnings: &mut Warnings) {
    let on_path = || search_path.split(':').filter(|directory| directory.starts_with('/')).take(16);
    let usual =
        ["/usr/bin", "/bin", "/usr/local/bin"].into_iter().filter(|usual| on_path().any(|d| d == *usual));
    let mut result = Ok(());
    for directory in usual.chain(on_path()).chain(["/usr/bin"]) {
        // A program that the pod mounts there takes precedence.
        let is_mounted = |name: &&str| {
            rootfs
                .root
                .resolve(Path::new(directory).join(name))
                .is_ok_and(|file| !rootfs.is_image(&file) && !volume.holds(rootfs, &file))
        };
        let links = volume
            .manifest
            .names_in("bin")
            .filter(|name| !is_mounted(name))
            .map(|name| (name, format!("{}/bin/{name}", volume.path)));
        result = link_all(rootfs, directory, links);
        if result.is_ok() {
            break;
        }
    }
    warnings.note("link programs onto the PATH", result);
}

/// Links the loader config files and the firmware, which programs expect at fixed paths.
pub(crate) fn fixed_paths(rootfs: &Rootfs, volume: &Volume, warnings: &mut Warnings) {
    for (place, path_in_volume) in volume.manifest.fixed_paths() {
        let Some((directory, name)) = place.rsplit_once('/') else { continue };
        let link = [(name, format!("{}/{path_in_volume}", volume.path))];
        warnings.note(format_args!("link {place}"), link_all(rootfs, directory, link));
    }
}

/// Tries every link, and returns the first failure. With no links, no directory is made.
fn link_all<'a>(
    rootfs: &Rootfs,
    directory: &str,
    links: impl IntoIterator<Item = (&'a str, String)>,
) -> io::Result<()> {
    let mut links = links.into_iter().peekable();
    if links.peek().is_none() {
        return Ok(());
    }
    link_into(&rootfs.directory(directory)?, links)
}

fn link_into<'a>(directory: &Directory, links: impl Iterator<Item = (&'a str, String)>) -> io::Result<()> {
    links.map(|(name, target)| directory.link(name, &target)).fold(Ok(()), Result::and)
}

pub(crate) fn system_library_directory(rootfs: &Rootfs, volume: &Volume) -> String {
    let triplet = volume.manifest.machine.triplet();
    let has_either = |name: &str| ["/usr", "/"].iter().any(|prefix| rootfs.has(Path::new(prefix).join(name)));
    if has_either("lib64/libc.so.6") {
        "/usr/lib64".into()
    } else if has_either(&format!("lib/{triplet}")) {
        format!("/usr/lib/{triplet}")
    } else {
        "/usr/lib".into()
    }
}
