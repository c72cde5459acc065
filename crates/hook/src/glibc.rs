//! Finds the image's glibc loaders. The driver's libraries need glibc, and not every loader reads
//! `/etc/ld.so.cache`.

use std::path::{Path, PathBuf};

use driver_volume::elf::Machine;

use crate::rootfs::Rootfs;
use crate::search_path::SearchPath;

const CACHE: &[u8] = b"/etc/ld.so.cache";
const MAX_LOADER_BYTES: u64 = 8 << 20;
/// Nix and Guix keep each glibc in a directory of its own, and an image may have several.
const STORES: [&str; 2] = ["/nix/store", "/gnu/store"];
const MAX_IN_A_STORE: usize = 32;

pub(crate) struct Loader {
    /// The loader's own directory, which it searches last.
    pub(crate) directory: PathBuf,
    pub(crate) reads_cache: bool,
    /// False if the loader was only found in a Nix or Guix store that the pod mounts.
    pub(crate) is_used: bool,
}

impl Loader {
    pub(crate) fn is_in_a_store(&self) -> bool {
        STORES.iter().any(|store| self.directory.starts_with(store))
    }
}

/// The image's glibc loaders. Empty for a musl image or a static one.
pub(crate) fn loaders(rootfs: &Rootfs, machine: Machine, search: &SearchPath) -> Vec<Loader> {
    let usual = Path::new(machine.loader());
    let name = usual.file_name().unwrap_or_default();
    let of_program = search.interpreter.iter().map(PathBuf::from).filter(|path| path.ends_with(name));
    let in_store = |store: &'static str| {
        let packages = rootfs.root.resolve(store).and_then(|store| store.list()).unwrap_or_default();
        let glibcs = packages.into_iter().filter(|package| package.contains("-glibc")).take(MAX_IN_A_STORE);
        glibcs.map(move |package| Path::new(store).join(package).join("lib").join(name))
    };
    let named = [usual.into()].into_iter().chain(of_program).map(|path| (path, true));
    let paths = named.chain(STORES.into_iter().flat_map(in_store).map(|path| (path, false)));

    let mut loaders = Vec::<Loader>::new();
    for (file, is_named) in
        paths.filter_map(|(path, is_named)| Some((rootfs.root.resolve(path).ok()?, is_named)))
    {
        let directory = file.path().parent().unwrap_or(file.path());
        if loaders.iter().all(|known| known.directory != directory) {
            let reads_cache = file.read(MAX_LOADER_BYTES).is_ok_and(|bytes| names_the_cache(&bytes));
            loaders.push(Loader {
                directory: directory.into(),
                reads_cache,
                is_used: is_named || rootfs.is_image(&file),
            });
        }
    }
    loaders
}

/// Whether the loader's binary contains the path `/etc/ld.so.cache`. Nix's loader has that path only below a
/// prefix.
fn names_the_cache(loader: &[u8]) -> bool {
    let mut prefixes = loader.split(|byte| *byte == 0).filter_map(|text| text.strip_suffix(CACHE));
    prefixes.any(|prefix| prefix.last().is_none_or(|byte| !byte.is_ascii_graphic()))
}
