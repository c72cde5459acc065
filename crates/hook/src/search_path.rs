//! Where the container's loader looks for libraries before it reads its cache.

use std::path::{Path, PathBuf};

use driver_volume::COMPAT_DIRECTORY;
use driver_volume::elf::Elf;

use crate::error::Error;
use crate::oci::Process;
use crate::rootfs::Rootfs;

/// The known compat directories. NVIDIA's framework images have the second, and their entry point adds it to
/// the search path.
pub(crate) const COMPAT_DIRECTORIES: [&str; 2] = [COMPAT_DIRECTORY, "/usr/local/cuda/compat/lib.real"];
/// Programs that Nix has built have this in their RUNPATH.
pub(crate) const NIX_DRIVER_DIRECTORY: &str = "/run/opengl-driver/lib";

const MAX_DIRECTORIES: usize = 1024;

pub(crate) struct SearchPath {
    /// `LD_LIBRARY_PATH`.
    pub(crate) variable: Vec<PathBuf>,
    /// The RPATH or RUNPATH of the container's first program.
    pub(crate) of_program: Vec<PathBuf>,
    /// The ELF interpreter of the container's first program.
    pub(crate) interpreter: Option<String>,
}

impl SearchPath {
    pub(crate) fn of(rootfs: &Rootfs, process: &Process) -> Result<Self, Error> {
        let mut paths = process.program_paths().into_iter().take(MAX_DIRECTORIES);
        let program = paths.find_map(|path| rootfs.root.resolve(path).ok());
        let elf = program.as_ref().and_then(|entry| Elf::read(entry.open().ok()?).ok()).unwrap_or_default();
        let origin = program.as_ref().and_then(|entry| entry.path().parent()?.to_str()).unwrap_or("/");
        // To the loader, an empty entry of a list is the working directory.
        let directories = |list: &str| -> Vec<PathBuf> {
            let entries = list.split([':', ';']).filter(|_| !list.is_empty()).take(MAX_DIRECTORIES + 1);
            let expand = |entry: &str| entry.replace("${ORIGIN}", origin).replace("$ORIGIN", origin);
            entries.map(|entry| Path::new("/").join(&process.cwd).join(expand(entry))).collect()
        };
        let search = Self {
            variable: directories(process.variable("LD_LIBRARY_PATH")),
            of_program: directories(&elf.run_path),
            interpreter: elf.interpreter.map(|interpreter| interpreter.path),
        };
        if search.before_cache().count() > MAX_DIRECTORIES {
            return Err(Error::Cuda(format!(
                "LD_LIBRARY_PATH and the program's RUNPATH name over {MAX_DIRECTORIES} directories; name fewer"
            )));
        }
        Ok(search)
    }

    pub(crate) fn before_cache(&self) -> impl Iterator<Item = &Path> {
        self.variable.iter().chain(&self.of_program).map(PathBuf::as_path)
    }
}
