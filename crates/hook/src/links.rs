//! Links from the image's usual directories into the volume, for what no cache serves.

use std::io;
use std::path::Path;

use driver_volume::{MOUNT_POINT, Manifest};

use crate::Warnings;
use crate::loader::Library;
use crate::rootfs::Rootfs;

/// A linker reads no cache, and run-time compilers link these.
const FOR_THE_LINKER: [&str; 4] = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"];

/// GBM and VDPAU look for their back ends beside the image's own libraries.
const BACK_ENDS: [&str; 2] = ["gbm", "vdpau"];

/// Without a cache every library is linked, since the loader then searches this directory.
pub(crate) fn libraries(
    rootfs: &Rootfs,
    volume: &Manifest,
    all: &[Library],
    is_cached: bool,
    warnings: &mut Warnings,
) {
    let system = system_library_directory(rootfs, volume);
    let wanted = all.iter().filter(|library| {
        library.machine == volume.machine && (!is_cached || FOR_THE_LINKER.contains(&library.name.as_str()))
    });
    let links = wanted.map(|library| (library.name.as_str(), library.path.clone()));
    warnings.note(format_args!("link libraries into {system}"), link_all(rootfs, &system, links));

    for back_end in BACK_ENDS {
        let (from, to) = (format!("lib64/{back_end}"), format!("{system}/{back_end}"));
        let links = volume.names_in(&from).map(|name| (name, format!("{MOUNT_POINT}/{from}/{name}")));
        warnings.note(format_args!("link a back end into {to}"), link_all(rootfs, &to, links));
    }
}

/// Links the programs into one directory that is on the container's `PATH`, which stays as it is.
pub(crate) fn programs(rootfs: &Rootfs, volume: &Manifest, search_path: &str, warnings: &mut Warnings) {
    let on_path = || search_path.split(':').filter(|directory| directory.starts_with('/')).take(16);
    let usual =
        ["/usr/bin", "/bin", "/usr/local/bin"].into_iter().filter(|usual| on_path().any(|d| d == *usual));
    let mut result = Ok(());
    for directory in usual.chain(on_path()).chain(["/usr/bin"]) {
        let links = volume.names_in("bin").map(|name| (name, format!("{MOUNT_POINT}/bin/{name}")));
        result = link_all(rootfs, directory, links);
        if result.is_ok() {
            break;
        }
    }
    warnings.note("link programs onto the PATH", result);
}

/// Loader files and firmware, which are looked for at fixed paths.
pub(crate) fn fixed_paths(rootfs: &Rootfs, volume: &Manifest, warnings: &mut Warnings) {
    for (place, path_in_volume) in volume.fixed_paths() {
        let Some((directory, name)) = place.rsplit_once('/') else { continue };
        let link = [(name, format!("{MOUNT_POINT}/{path_in_volume}"))];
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
    let directory = rootfs.directory(directory)?;
    links.map(|(name, target)| directory.link(name, &target)).fold(Ok(()), Result::and)
}

fn system_library_directory(rootfs: &Rootfs, volume: &Manifest) -> String {
    let triplet = volume.machine.triplet();
    let has_either = |name: &str| ["/usr", "/"].iter().any(|prefix| rootfs.has(Path::new(prefix).join(name)));
    if has_either("lib64/libc.so.6") {
        "/usr/lib64".into()
    } else if has_either(&format!("lib/{triplet}")) {
        format!("/usr/lib/{triplet}")
    } else {
        "/usr/lib".into()
    }
}
