//! The steps that CUDA needs in order to load: each loader must find the chosen libraries, and no other
//! version.

use std::path::{Path, PathBuf};

use driver_volume::MOUNT_POINT;

use crate::glibc::Loader;
use crate::links;
use crate::loader::{self, Library};
use crate::other_drivers::{self, OtherDrivers};
use crate::rootfs::Rootfs;
use crate::search_path::{NIX_DRIVER_DIRECTORY, SearchPath};
use crate::volume::Volume;
use crate::warnings::Warnings;

/// How many `LD_LIBRARY_PATH` directories are tried as a place for the libraries' links.
const MAX_TRIED: usize = 16;

pub(crate) struct Image<'a> {
    pub(crate) rootfs: &'a Rootfs,
    pub(crate) volume: &'a Volume,
    pub(crate) libraries: &'a [Library],
    pub(crate) search: &'a SearchPath,
}

impl Image<'_> {
    /// Makes each loader find the chosen libraries, and no other version. The error says why a loader would
    /// not.
    pub(crate) fn serve(&self, loaders: &[Loader], warnings: &mut Warnings) -> Result<(), String> {
        let mut cached_elsewhere = Vec::new();
        let cached = loader::update_cache(self.rootfs, self.libraries, &mut cached_elsewhere);
        let is_cached = warnings.note("update /etc/ld.so.cache", cached);
        let found = self.link_libraries(loaders, is_cached, warnings);

        let mut others = OtherDrivers::new(self.rootfs, self.volume, self.libraries);
        let mut first = self.search.of_program.clone();
        let mut later = other_drivers::usual_directories(self.volume.manifest.machine);
        if is_cached { &mut later } else { &mut first }.extend(cached_elsewhere);
        let mut alone = Ok(());
        for directory in first {
            alone = alone.and(others.replace_in(&directory, &[], warnings));
        }
        for (at, directory) in self.search.variable.iter().enumerate() {
            alone = alone.and(others.replace_in(directory, &self.search.variable[..at], warnings));
        }
        for directory in later {
            let replaced = others.replace_in(&directory, &[], warnings);
            warnings.0.extend(replaced.err());
        }
        found.and(alone.map_err(|reason| {
            format!("{reason}. Take that directory off LD_LIBRARY_PATH or the program's RUNPATH, or remove the mount")
        }))
    }

    /// Links the libraries into directories that loaders search without `ld.so.cache`.
    fn link_libraries(
        &self,
        loaders: &[Loader],
        is_cached: bool,
        warnings: &mut Warnings,
    ) -> Result<(), String> {
        let Self { rootfs, volume, libraries, search } = *self;
        let mut link = |directory: &Path| {
            let linked = links::every_library(rootfs, volume, libraries, directory);
            warnings.note(format_args!("link libraries into {}", directory.display()), linked)
        };
        let uncached = Vec::from_iter(loaders.iter().filter(|loader| !is_cached || !loader.reads_cache));
        let needs_links = !is_cached || !uncached.is_empty();
        let system = PathBuf::from(links::system_library_directory(rootfs, volume));
        let is_in_system = needs_links && link(&system);

        // An image with one of these on `LD_LIBRARY_PATH` was built for the container toolkit, which mounts
        // the driver there.
        let toolkit = ["/usr/lib64".into(), Path::new("/usr/lib").join(volume.manifest.machine.triplet())];
        let has_volume = |directory: &PathBuf| {
            let is_its_path = directory.starts_with(MOUNT_POINT) || directory.starts_with(&volume.path);
            let nvml = || rootfs.root.resolve(directory.join("libnvidia-ml.so.1"));
            is_its_path
                && directory.ends_with("lib64")
                && nvml().is_ok_and(|file| volume.holds(rootfs, &file))
        };
        let named = search.variable.iter().filter(|directory| needs_links || toolkit.contains(directory));
        let is_on_variable =
            search.variable.iter().any(has_volume) || named.take(MAX_TRIED).any(|directory| link(directory));

        let mut unserved = Vec::new();
        for loader in uncached {
            let is_beside_it =
                if loader.directory == system { is_in_system } else { link(&loader.directory) };
            unserved.extend((!is_beside_it && !is_on_variable).then_some(loader));
        }
        let for_nix = links::nix_driver_directory(rootfs, volume, libraries);
        let is_for_nix = match for_nix {
            Err(_) if !needs_links => false,
            _ => warnings.note(format_args!("link {NIX_DRIVER_DIRECTORY}"), for_nix),
        };
        // Nix puts this directory in the RUNPATH of every CUDA program, but the container's first program may
        // not be one.
        let is_searched = search.before_cache().any(|directory| directory == Path::new(NIX_DRIVER_DIRECTORY));
        let is_served = |loader: &Loader| is_for_nix && (is_searched || loader.is_in_a_store());
        match unserved.iter().find(|loader| loader.is_used && !is_served(loader)) {
            None => Ok(()),
            Some(loader) => Err(format!(
                "the loader in {} can't be told where the driver is ({}). Add {}/lib64 to LD_LIBRARY_PATH",
                loader.directory.display(),
                warnings.0.join("; "),
                volume.path
            )),
        }
    }
}
