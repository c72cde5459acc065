//! The library, through its public interface, on small drivers laid out as real ones are.

#![allow(clippy::unwrap_used)]

mod elf;
mod image;
mod layouts;
mod ld_cache;
mod root;
mod selection;
mod store;

use std::path::PathBuf;

use driver_volume::elf::Machine;
use driver_volume::ld_cache::{Cache, Library};
use driver_volume::{Driver, Search};
use proptest::test_runner::{Config, RngSeed};
use testkit::elf::{self as fake, Machine::X86_64};

const V: &str = "550.163.01";

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A driver root under construction. `$V` in a path stands for the driver's version.
struct Install(tempfile::TempDir);

impl Install {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With NVML and CUDA in `directory`.
    fn with_core(directory: &str, machine: fake::Machine) -> Self {
        let install = Self::new();
        for stem in ["libnvidia-ml", "libcuda"] {
            install.elf(
                &format!("{directory}/{stem}.so.$V"),
                fake::Library::new(machine, &format!("{stem}.so.1")),
            );
        }
        install
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path.trim_start_matches('/').replace("$V", V))
    }

    fn file(&self, path: &str, content: impl AsRef<[u8]>) {
        testkit::write(self.path(path), content);
    }

    fn elf(&self, path: &str, library: fake::Library) {
        self.file(path, library.bytes());
    }

    fn library(&self, path: &str, soname: &str) {
        self.elf(path, fake::Library::new(X86_64, &soname.replace("$V", V)));
    }

    fn link(&self, path: &str, target: &str) {
        testkit::link(self.path(path), target.replace("$V", V));
    }

    /// An `ld.so.cache` that lists each path under its file name.
    fn cache(&self, place: &str, paths: &[&str]) {
        let mut cache = Cache::default();
        paths.iter().for_each(|path| {
            cache.prefer(Library::new(path.rsplit('/').next().unwrap(), path, Machine::X86_64))
        });
        self.file(place, cache.to_bytes());
    }

    fn search(&self) -> Search {
        let mut search = Search::new(self.0.path());
        search.machine = Machine::X86_64;
        search
    }

    fn find(&self) -> Driver {
        self.search().find().unwrap()
    }
}

/// The file in the root behind a path of the volume, or `""`.
fn source(driver: &Driver, path: &str) -> String {
    let found = driver.source_of(&path.replace("$V", V));
    found.map(|path| path.to_str().unwrap().replace(V, "$V")).unwrap_or_default()
}
