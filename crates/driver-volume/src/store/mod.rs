//! A directory of immutable volumes, each named by its driver's version and a digest of its content.

mod error;
mod executable;
mod label;
mod write;

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub use error::StoreError;
pub use executable::{allow_execution, install_program};
pub use label::share_with_containers;

use self::error::failed_to;
use crate::find::Driver;
use crate::{DriverVersion, Item, Manifest};

/// The directory in which a volume is built or deleted. Only the holder of the store's lock uses it.
const SCRATCH: &str = ".scratch";
/// Records which volume the last build's source files gave, so that unchanged files need not be read again.
const LAST_BUILD: &str = ".last-build";

/// A complete volume. While this value lives, no process can remove the volume from the store.
#[derive(Debug)]
pub struct Volume {
    path: PathBuf,
    manifest: Manifest,
    _in_use: File,
}

impl Volume {
    fn open(path: PathBuf) -> io::Result<Self> {
        let in_use = File::open(&path)?;
        in_use.lock_shared()?;
        let manifest = Manifest::read(&path)?;
        for (name, item) in &manifest.items {
            let found = path.join(name).metadata()?;
            if matches!(item, Item::File { size } if *size != found.len()) {
                return Err(io::Error::other(format!("{name} has the wrong size")));
            }
        }
        Ok(Self { path, manifest, _in_use: in_use })
    }

    /// The volume's directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The volume's name in the store.
    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// The volume's manifest.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }
}

/// The volumes of one node. Several processes may share it.
#[derive(Clone, Debug)]
pub struct Store {
    directory: PathBuf,
}

impl Store {
    /// Opens `directory`, creating it if need be. It belongs on disk: a volume is hundreds of megabytes.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, StoreError> {
        let directory = directory.as_ref();
        let absolute = write::create_directories(directory).and_then(|()| std::path::absolute(directory));
        Ok(Self { directory: absolute.map_err(failed_to("create", directory))? })
    }

    /// The volume of this driver, copied only if the store has none with the same content.
    pub fn build(&self, driver: &Driver) -> Result<Volume, StoreError> {
        let _lock = self.lock()?;
        let last_build = self.directory.join(LAST_BUILD);
        let sources = write::digest_of_identities(driver);
        let remembered = fs::read_to_string(&last_build).unwrap_or_default();
        if let Some(name) = remembered.strip_prefix(&sources)
            && let Ok(volume) = Volume::open(self.directory.join(name.trim()))
        {
            return Ok(volume);
        }

        let prefix = format!("{}-", driver.version());
        let path = || Ok(self.directory.join(prefix.clone() + &write::digest_of_content(driver)?));
        let volume = if self.names()?.iter().any(|name| name.starts_with(&prefix)) {
            let path = path()?;
            Volume::open(path.clone()).or_else(|_| self.create(driver, || Ok(path)))?
        } else {
            self.create(driver, path)?
        };
        // Best-effort: without this record, the next build only has to read the driver again.
        let _ = fs::write(last_build, format!("{sources} {}\n", volume.name()));
        Ok(volume)
    }

    /// The most recently used volume of this version. Useful when the driver's files are gone from the host.
    pub fn saved(&self, version: &DriverVersion) -> Option<Volume> {
        let last_build = fs::read_to_string(self.directory.join(LAST_BUILD)).unwrap_or_default();
        let mut names = self.names().ok()?;
        names.retain(|name| name.starts_with(&format!("{version}-")));
        names.sort_by_cached_key(|name| {
            (
                last_build.contains(name),
                self.directory.join(name).metadata().and_then(|found| found.modified()).ok(),
            )
        });
        names.into_iter().rev().find_map(|name| Volume::open(self.directory.join(name)).ok())
    }

    /// The names of all volumes.
    pub fn names(&self) -> Result<Vec<String>, StoreError> {
        let entries = fs::read_dir(&self.directory).map_err(failed_to("list", &self.directory))?;
        Ok(entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .filter(|n| is_volume_name(n))
            .collect())
    }

    /// Whether any process has a [`Volume`] of this name.
    pub fn is_in_use(&self, name: &str) -> bool {
        File::open(self.directory.join(name)).is_ok_and(|volume| volume.try_lock().is_err())
    }

    /// Removes a volume, unless a [`Volume`] of it is alive. Returns whether it is gone.
    pub fn remove(&self, name: &str) -> Result<bool, StoreError> {
        let path = self.directory.join(name);
        if !is_volume_name(name) {
            return Err(failed_to("remove", &path)(io::Error::other("not a volume's name")));
        }
        let _lock = self.lock()?;
        let unused = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
            other => other.map_err(failed_to("open", &path))?,
        };
        match unused.try_lock() {
            Ok(()) => self.discard(&path).map(|()| true).map_err(failed_to("remove", &path)),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(failed_to("lock", &path)(error)),
        }
    }

    /// `path` runs during the copy, because the digest for a volume's name takes about as long.
    fn create(
        &self,
        driver: &Driver,
        path: impl FnOnce() -> Result<PathBuf, StoreError>,
    ) -> Result<Volume, StoreError> {
        let scratch = self.directory.join(SCRATCH);
        let written = std::thread::scope(|scope| {
            let copy = std::thread::Builder::new().spawn_scoped(scope, || write::volume(driver, &scratch));
            let (copy, path) = (copy.map_err(failed_to("write", &scratch))?, path());
            copy.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(path)
        });
        let placed = written.and_then(|path| {
            // Containers may have a damaged volume mounted, so repair it in place instead of replacing its
            // directory.
            let place =
                if path.is_dir() { write::move_into } else { |from: &Path, to: &Path| fs::rename(from, to) };
            place(&scratch, &path)
                .and_then(|()| File::open(&self.directory)?.sync_all())
                .map_err(failed_to("create", &path))?;
            Ok(path)
        });
        let _ = fs::remove_dir_all(&scratch);
        let path = placed?;
        Volume::open(path.clone()).map_err(failed_to("open", &path))
    }

    /// Renames before deleting, so that a crash leaves no partial volume under a valid name.
    fn discard(&self, path: &Path) -> io::Result<()> {
        let scratch = self.directory.join(SCRATCH);
        fs::rename(path, &scratch)?;
        fs::remove_dir_all(scratch)
    }

    /// Takes the store's lock, and removes the scratch directory that a crashed process left.
    fn lock(&self) -> Result<File, StoreError> {
        let lock = File::open(&self.directory).and_then(|file| file.lock().map(|()| file));
        let lock = lock.map_err(failed_to("lock", &self.directory))?;
        let scratch = self.directory.join(SCRATCH);
        match fs::remove_dir_all(&scratch) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(failed_to("clear", &scratch)(error)),
            _ => Ok(lock),
        }
    }
}

fn is_volume_name(name: &str) -> bool {
    name.split_once('-').is_some_and(|(version, digest)| {
        DriverVersion::parse(version).is_some()
            && digest.len() == write::DIGEST_DIGITS
            && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}
