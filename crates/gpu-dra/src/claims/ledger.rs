//! Who holds what, on disk. Nothing is cached, so any plugin pod can serve any call.
//!
//! ```text
//! claims/<claim UID>.json        the record, which is the truth
//! holders/<GPU UUID>/<claim UID> an empty file: an index of the records that own part of this GPU
//! ```
//!
//! A record is written before its index entries and removed after them, so a kill at any point leaves
//! something that unprepare can clear by the UID alone.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::locks::Lock;
use super::record::{self, Record, Unreadable};

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("cannot use {0}: {1}")]
    Io(PathBuf, io::Error),
    #[error("cannot read the record {0}: {1}")]
    Record(PathBuf, Unreadable),
    #[error("{device} is held by claim {holder}; it is free when that claim's pods are gone")]
    Held { device: String, holder: String },
    #[error(transparent)]
    Spec(#[from] cdi::FileError),
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |cause| StateError::Io(path.into(), cause)
}

#[derive(Clone)]
pub struct Ledger {
    directory: PathBuf,
}

impl Ledger {
    pub fn open(directory: &Path) -> Result<Self, StateError> {
        for path in ["claims", "holders", "locks"].map(|name| directory.join(name)) {
            fs::create_dir_all(&path).map_err(at(&path))?;
        }
        Ok(Self { directory: directory.into() })
    }

    /// Orders everything that is done to one claim.
    pub async fn lock_claim(&self, uid: &str) -> Result<Lock, StateError> {
        let path = self.claim_lock_path(uid);
        Lock::transient(&path, Duration::from_millis(20)).await.map_err(at(&path))
    }

    pub fn try_lock_claim(&self, uid: &str) -> Result<Option<Lock>, StateError> {
        let path = self.claim_lock_path(uid);
        Lock::try_transient(&path).map_err(at(&path))
    }

    /// Waits to become the one instance that publishes and cleans up.
    pub async fn lock_ownership(&self) -> Result<Lock, StateError> {
        let path = self.directory.join("locks/owner");
        Lock::transient(&path, Duration::from_millis(250)).await.map_err(at(&path))
    }

    pub fn lock_base_spec(&self) -> Result<Lock, StateError> {
        let path = self.directory.join("locks/base-spec");
        Lock::wait(&path).map_err(at(&path))
    }

    pub fn has(&self, uid: &str) -> bool {
        self.record_path(uid).try_exists().unwrap_or(true)
    }

    /// Every claim that has a record. Prepare never needs this.
    pub fn uids(&self) -> Result<Vec<String>, StateError> {
        let names = list(&self.directory.join("claims"))?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".json")).map(String::from).collect())
    }

    pub fn read(&self, uid: &str) -> Result<Option<Record>, StateError> {
        let (path, mut bytes) = (self.record_path(uid), Vec::new());
        match File::open(&path).and_then(|file| file.take(record::MAX_BYTES).read_to_end(&mut bytes)) {
            Ok(_) => Record::parse(&bytes, uid).map(Some).map_err(|cause| StateError::Record(path, cause)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(StateError::Io(path, error)),
        }
    }

    /// Takes all of the record's devices or none. It reads only the state of those GPUs.
    pub fn acquire(&self, record: &Record) -> Result<(), StateError> {
        let gpus: BTreeSet<_> = record.owned().map(|device| self.holders_of(&device.uuid)).collect();
        let lock = |gpu: &PathBuf| fs::create_dir_all(gpu).and_then(|()| Lock::wait(gpu)).map_err(at(gpu));
        let _locks = gpus.iter().map(lock).collect::<Result<Vec<_>, _>>()?;
        for device in record.owned() {
            if let Some(holder) = self.other_holder(&device.uuid, &record.uid)? {
                return Err(StateError::Held { device: device.name.clone(), holder });
            }
        }
        self.write(record)?;
        gpus.iter()
            .map(|gpu| gpu.join(&record.uid))
            .try_for_each(|entry| fs::write(&entry, "").map_err(at(&entry)))
    }

    /// Forgets a claim. Without its record, every GPU's index is cleared of it.
    pub fn release(&self, uid: &str, record: Option<&Record>) -> Result<(), StateError> {
        let gpus = match record {
            Some(record) => record.owned().map(|device| device.uuid.clone()).collect(),
            None => list(&self.directory.join("holders"))?,
        };
        let entries = gpus.iter().map(|gpu| self.holders_of(gpu).join(uid));
        entries.chain([self.staging_path(uid), self.record_path(uid)]).try_for_each(|path| remove(&path))
    }

    /// The caller holds the GPU's lock.
    fn other_holder(&self, gpu: &str, uid: &str) -> Result<Option<String>, StateError> {
        let directory = self.holders_of(gpu);
        for other in list(&directory)?.into_iter().filter(|other| other != uid) {
            match self.read(&other) {
                Ok(Some(record)) if record.owned().any(|device| device.uuid == gpu) => {
                    return Ok(Some(format!("{}/{} (UID {other})", record.namespace, record.name)));
                }
                // A power cut can keep an entry and lose its record.
                Ok(_) => remove(&directory.join(other))?,
                Err(error) => return Ok(Some(format!("with UID {other} ({error})"))),
            }
        }
        Ok(None)
    }

    /// Nothing is synced. A plain claim changes nothing that outlives a power cut, and after one the
    /// kubelet prepares or unprepares each claim again.
    fn write(&self, record: &Record) -> Result<(), StateError> {
        if self.read(&record.uid).is_ok_and(|stored| stored.as_ref() == Some(record)) {
            return Ok(());
        }
        let (staging, path) = (self.staging_path(&record.uid), self.record_path(&record.uid));
        let write =
            || fs::write(&staging, serde_json::to_vec(record)?).and_then(|()| fs::rename(&staging, &path));
        write().map_err(at(&path))
    }

    fn record_path(&self, uid: &str) -> PathBuf {
        self.directory.join(format!("claims/{uid}.json"))
    }

    fn staging_path(&self, uid: &str) -> PathBuf {
        self.directory.join(format!("claims/{uid}.new"))
    }

    fn claim_lock_path(&self, uid: &str) -> PathBuf {
        self.directory.join(format!("locks/claim-{uid}"))
    }

    fn holders_of(&self, gpu: &str) -> PathBuf {
        self.directory.join("holders").join(gpu)
    }
}

fn list(directory: &Path) -> Result<Vec<String>, StateError> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(directory).and_then(|entries| entries.map(name).collect()).map_err(at(directory))
}

fn remove(path: &Path) -> Result<(), StateError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(StateError::Io(path.into(), error)),
        _ => Ok(()),
    }
}
