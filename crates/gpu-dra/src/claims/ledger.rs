//! Who holds what, on disk. Nothing is cached, so any plugin pod can serve any call.
//!
//! ```text
//! claims/<claim UID>.json        the record, which is the truth
//! holders/<GPU UUID>/<claim UID> an index of the records that own part of this GPU
//! ```
//!
//! A record is written before its index entries and removed after them, so a kill at any point leaves
//! something that unprepare can clear by the UID alone. Its first entry holds a copy of it, and the others
//! are empty.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::watch;

use super::locks::{self, Lock, open_directory, open_file};
use super::record::{self, HeldDevice, Record, Unreadable};

const STAGING: &str = "new";
const CLAIM_LOCKS: &str = "claims";
const USUAL_RECORD_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("cannot use {0}: {1}")]
    Io(PathBuf, io::Error),
    #[error("cannot read the record {0}: {1}")]
    Record(PathBuf, Unreadable),
    #[error("{device} is held by claim {holder}; it is free when that claim's pods are gone")]
    Held { device: String, holder: String, holder_uid: String },
    #[error("the claim with UID {0} may share it, and its record can't be read: {1}")]
    UnknownHolder(String, String),
    #[error("cannot change the settings of {0}: {1}")]
    Setting(String, nvidia::SettingError),
    #[error(transparent)]
    Mps(#[from] super::sharing::MpsError),
    #[error("the node no longer shows {0}; the plugin's log says why")]
    Vanished(String),
    #[error("the claim was unprepared meanwhile")]
    Ended,
    #[error("cannot change the GPU for {0}: {1}")]
    Mig(String, nvidia::MigError),
    #[error(transparent)]
    Spec(#[from] cdi::FileError),
}

pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |cause| StateError::Io(path.into(), cause)
}

#[derive(Clone)]
pub struct Ledger {
    pub(super) directory: PathBuf,
    pub(super) changed: watch::Sender<()>,
}

impl Ledger {
    pub fn open(directory: &Path) -> Result<Self, StateError> {
        for path in ["claims", "damaged", "ended", "holders", "locks", "mig", "settings"]
            .map(|name| directory.join(name))
        {
            fs::create_dir_all(&path).map_err(at(&path))?;
        }
        let ledger = Self::at(directory);
        // Now, since an unprepare has to work on a disk that has filled up by then.
        let _ = ledger.lock_file(CLAIM_LOCKS, Ok);
        Ok(ledger)
    }

    /// Makes no directory, for those who only read.
    pub fn at(directory: &Path) -> Self {
        Self { directory: directory.into(), changed: watch::Sender::default() }
    }

    /// Orders everything that is done to one claim.
    pub async fn lock_claim(&self, uid: &str) -> Result<Lock, StateError> {
        locks::poll(Duration::from_millis(20), || self.try_lock_claim(uid)).await
    }

    pub fn try_lock_claim(&self, uid: &str) -> Result<Option<Lock>, StateError> {
        self.lock_file(CLAIM_LOCKS, |file| Lock::name_if_free(file, uid))
    }

    /// Waits to become the one instance that publishes and cleans up.
    pub async fn lock_ownership(&self) -> Result<Lock, StateError> {
        locks::poll(Duration::from_millis(250), || self.try_lock_ownership()).await
    }

    pub fn try_lock_ownership(&self) -> Result<Option<Lock>, StateError> {
        self.lock_file("owner", Lock::if_free)
    }

    /// For [`nvidia::Nvml::locking_in`].
    pub fn lock_directory(&self) -> PathBuf {
        self.directory.join("locks")
    }

    pub fn lock_takeover(&self) -> Result<Lock, StateError> {
        self.lock_file("takeover", Lock::wait)
    }

    pub fn lock_base_spec(&self) -> Result<Lock, StateError> {
        self.lock_file("base-spec", Lock::wait)
    }

    pub fn has(&self, uid: &str) -> bool {
        self.record_path(uid).try_exists().unwrap_or(true)
    }

    /// Every claim that has a record. A prepare needs this only when a GPU has just vanished.
    pub fn uids(&self) -> Result<Vec<String>, StateError> {
        let names = list(&self.directory.join("claims"))?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".json")).map(String::from).collect())
    }

    /// A damaged record reads as what can be salvaged of it, so its devices are never taken for free.
    pub fn read(&self, uid: &str) -> Result<Option<Record>, StateError> {
        match self.read_as_stored(uid) {
            Err(StateError::Record(_, Unreadable::Damaged(_))) => self.salvage(uid).map(Some),
            other => other,
        }
    }

    pub fn read_as_stored(&self, uid: &str) -> Result<Option<Record>, StateError> {
        read_record(&self.record_path(uid), uid)
    }

    pub fn lock_gpu(&self, gpu: &str) -> Result<Lock, StateError> {
        let directory = self.holders_of(gpu);
        open_directory(&directory).and_then(Lock::wait).map_err(at(&directory))
    }

    pub fn lock_gpus(&self, record: &Record) -> Result<Vec<Lock>, StateError> {
        record.owned_gpus().into_iter().map(|gpu| self.lock_gpu(gpu)).collect()
    }

    /// Takes all of the record's devices or none, and returns their GPUs' locks. It reads only their state.
    pub fn acquire(&self, record: &Record) -> Result<Vec<Lock>, StateError> {
        let locks = self.lock_if_free(record)?;
        self.write(record).map(|()| locks)
    }

    /// The locks of the record's GPUs, if no other claim is in its way.
    pub(super) fn lock_if_free(&self, record: &Record) -> Result<Vec<Lock>, StateError> {
        let locks = self.lock_gpus(record)?;
        for device in record.owned() {
            if let Some((holder, holder_uid)) = self.conflicting_claim(device, &record.uid)? {
                return Err(StateError::Held { device: device.name.clone(), holder, holder_uid });
            }
        }
        Ok(locks)
    }

    /// Every GPU that any claim has ever held.
    pub fn indexed_gpus(&self) -> Result<Vec<String>, StateError> {
        list(&self.directory.join("holders"))
    }

    /// The records of the claims that own any part of a GPU. It fails unless all of them are known.
    pub fn records_on(&self, gpu: &str) -> Result<Vec<Record>, StateError> {
        self.read_holders(gpu)?.into_iter().collect()
    }

    /// The same, with an error for each record that can't be read.
    pub fn read_holders(&self, gpu: &str) -> Result<Vec<Result<Record, StateError>>, StateError> {
        let read = |uid: String| {
            self.read(&uid).map_err(|cause| StateError::UnknownHolder(uid, cause.to_string())).transpose()
        };
        Ok(self.holders(gpu)?.into_iter().filter_map(read).collect())
    }

    /// The claims that own any part of a GPU.
    pub fn holders(&self, gpu: &str) -> Result<Vec<String>, StateError> {
        match list(&self.holders_of(gpu)) {
            Err(StateError::Io(_, cause)) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            other => other,
        }
    }

    /// Forgets a claim. Without its record, every GPU's index is cleared of it.
    pub fn release(&self, uid: &str, record: Option<&Record>) -> Result<(), StateError> {
        let gpus = match record {
            Some(record) => record.owned().map(|device| device.uuid.clone()).collect(),
            None => self.indexed_gpus()?,
        };
        let entries = gpus.iter().map(|gpu| self.holders_of(gpu).join(uid));
        entries.chain([self.staging_path(uid), self.record_path(uid)]).try_for_each(|path| remove(&path))
    }

    /// Removes the half-written records that kills have left.
    pub(super) fn remove_leftovers(&self) -> Result<(), StateError> {
        for uid in list(&self.directory.join("claims"))?.iter().filter_map(|name| name.strip_suffix(".new")) {
            if let Some(_lock) = self.try_lock_claim(uid)? {
                remove(&self.staging_path(uid))?;
            }
        }
        Ok(())
    }

    /// The title and UID of another claim that holds any of the same hardware. The caller holds the GPU's lock.
    fn conflicting_claim(
        &self,
        device: &HeldDevice,
        uid: &str,
    ) -> Result<Option<(String, String)>, StateError> {
        for other in self.holders(&device.uuid)?.into_iter().filter(|other| other != uid) {
            match self.read(&other) {
                Ok(Some(record)) => match record.owned().find(|theirs| theirs.excludes(device)) {
                    Some(theirs) if theirs.is_share_of_same(device) => {
                        return Ok(Some((
                            format!("{}, whose share has another sharing config", record.title()),
                            other,
                        )));
                    }
                    Some(_) => return Ok(Some((record.title(), other))),
                    None => {}
                },
                // A power cut can keep an entry and lose its record.
                Ok(None) => remove(&self.holders_of(&device.uuid).join(other))?,
                Err(error) => return Ok(Some((format!("with UID {other} ({error})"), other))),
            }
        }
        Ok(None)
    }

    /// The record, and then its index entries. The caller holds its GPUs' locks.
    pub(super) fn write(&self, record: &Record) -> Result<(), StateError> {
        self.write_record(record)?;
        for (place, gpu) in record.owned_gpus().into_iter().enumerate() {
            let entry = self.holders_of(gpu).join(&record.uid);
            match File::create_new(&entry) {
                Ok(mut first) if place == 0 => drop(record.to_bytes().map(|copy| first.write_all(&copy))),
                Ok(_) => {}
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(at(&entry)(error)),
                Err(_) if place == 0 => self.refresh_copy(record),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Only a record with something to undo is synced. A plain claim changes nothing on the node, and
    /// after a power cut the kubelet prepares or unprepares it again.
    pub(super) fn write_record(&self, record: &Record) -> Result<(), StateError> {
        if self.read_as_stored(&record.uid).is_ok_and(|stored| stored.as_ref() == Some(record)) {
            return Ok(());
        }
        let path = self.record_path(&record.uid);
        let write = || replace(&path, &record.to_bytes()?, record.has_something_to_undo());
        write().map_err(at(&path))
    }

    /// A copy is a comfort, so no failure here counts. One that is half written fails its checksum.
    pub(super) fn refresh_copy(&self, record: &Record) {
        let Some(entry) = record.owned_gpus().first().map(|gpu| self.holders_of(gpu).join(&record.uid))
        else {
            return;
        };
        let refresh = || {
            let (bytes, stored) = (record.to_bytes()?, fs::read(&entry)?);
            if stored == bytes {
                return Ok(());
            }
            File::options().write(true).truncate(!stored.is_empty()).open(&entry)?.write_all(&bytes)
        };
        let _: io::Result<()> = refresh();
    }

    pub(super) fn record_path(&self, uid: &str) -> PathBuf {
        self.directory.join(format!("claims/{uid}.json"))
    }

    fn staging_path(&self, uid: &str) -> PathBuf {
        self.record_path(uid).with_extension(STAGING)
    }

    fn lock_file<T>(&self, name: &str, take: impl FnOnce(File) -> io::Result<T>) -> Result<T, StateError> {
        let path = self.lock_directory().join(name);
        open_file(&path).and_then(take).map_err(at(&path))
    }

    pub(super) fn holders_of(&self, gpu: &str) -> PathBuf {
        self.directory.join("holders").join(gpu)
    }
}

pub(super) fn read_record(path: &Path, uid: &str) -> Result<Option<Record>, StateError> {
    let mut bytes = Vec::with_capacity(USUAL_RECORD_BYTES);
    match File::open(path).and_then(|file| file.take(record::MAX_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => Record::parse(&bytes, uid).map(Some).map_err(|cause| StateError::Record(path.into(), cause)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(StateError::Io(path.into(), error)),
    }
}

/// Replaces a file atomically. It may have one writer at a time.
pub fn replace(path: &Path, content: &[u8], durably: bool) -> io::Result<()> {
    let staging = path.with_extension(STAGING);
    let write = || {
        let mut file = File::create(&staging)?;
        file.write_all(content)?;
        if !durably {
            return fs::rename(&staging, path);
        }
        file.sync_all().and_then(|()| fs::rename(&staging, path)).and_then(|()| sync_parent(path))
    };
    write().inspect_err(|_| drop(fs::remove_file(&staging)))
}

pub(super) fn list(directory: &Path) -> Result<Vec<String>, StateError> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(directory).and_then(|entries| entries.map(name).collect()).map_err(at(directory))
}

pub(super) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

pub(super) fn remove(path: &Path) -> Result<(), StateError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(StateError::Io(path.into(), error)),
        _ => Ok(()),
    }
}
