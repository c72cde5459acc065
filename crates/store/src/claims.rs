//! Who holds what: the claims' records, and an index of them by GPU.
//!
//! ```text
//! claims/<claim UID>.json        the record, which is authoritative
//! holders/<GPU UUID>/<claim UID> an index of the records that own part of this GPU
//! damaged/<claim UID>.json       the last few damaged records
//! ```
//!
//! A record is written before its index entries and removed after them, so after a kill at any point unprepare can
//! clean up with the UID alone. A claim's first index entry holds a backup of the record, and the others are empty.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use model::devices::vfio_uuid;
use model::record::{HeldDevice, Record};

use crate::error::{Error, Unreadable, at};
use crate::file_lock::{Lock, open_directory};
use crate::files::{STAGING, empty_if_missing, list, list_stems, remove, replace};
use crate::locks::Locks;
use crate::record_file;

/// How many damaged records are kept for troubleshooting.
const KEPT_DAMAGED: usize = 16;

#[derive(Clone)]
pub struct Claims {
    pub(crate) directory: PathBuf,
    pub(crate) locks: Locks,
}

impl Claims {
    pub fn has(&self, uid: &str) -> bool {
        self.record_path(uid).try_exists().unwrap_or(true)
    }

    /// The UIDs of all claims that have a record.
    pub fn uids(&self) -> Result<Vec<String>, Error> {
        list_stems(&self.directory.join("claims"))
    }

    /// Reads a claim's record. A damaged record is salvaged, so that its devices are never considered free.
    pub fn read(&self, uid: &str) -> Result<Option<Record>, Error> {
        match self.read_as_stored(uid) {
            Err(Error::Record(_, Unreadable::Damaged(_))) => self.salvage(uid).map(Some),
            other => other,
        }
    }

    pub fn read_as_stored(&self, uid: &str) -> Result<Option<Record>, Error> {
        record_file::read(&self.record_path(uid), uid)
    }

    pub fn lock_gpu(&self, gpu: &str) -> Result<Lock, Error> {
        let directory = self.holders_of(gpu);
        open_directory(&directory).and_then(Lock::wait).map_err(at(&directory))
    }

    pub fn lock_gpus(&self, record: &Record) -> Result<Vec<Lock>, Error> {
        record.owned_gpus().into_iter().map(|gpu| self.lock_gpu(gpu)).collect()
    }

    /// Writes the record unless another claim holds any of its devices, and returns the locks of its GPUs. It reads
    /// only the state of those GPUs.
    pub fn acquire(&self, record: &Record) -> Result<Vec<Lock>, Error> {
        let locks = self.lock_if_free(record)?;
        self.write(record).map(|()| locks)
    }

    /// Locks the record's GPUs. Fails if another claim holds any of the record's devices.
    pub fn lock_if_free(&self, record: &Record) -> Result<Vec<Lock>, Error> {
        let locks = self.lock_gpus(record)?;
        for device in record.owned() {
            if let Some((holder, holder_uid)) = self.conflicting_claim(device, &record.uid)? {
                return Err(Error::Held { device: device.name.clone(), holder, holder_uid });
            }
        }
        Ok(locks)
    }

    /// The UUIDs of all GPUs that any claim has ever held.
    pub fn indexed_gpus(&self) -> Result<Vec<String>, Error> {
        list(&self.directory.join("holders"))
    }

    /// The records of the claims that own any part of a GPU. Fails if any of them can't be read.
    pub fn records_on(&self, gpu: &str) -> Result<Vec<Record>, Error> {
        self.read_holders(gpu)?.collect()
    }

    /// Like [`Self::records_on`], but reads each record only when it is asked for, and gives each its own error.
    pub fn read_holders(
        &self,
        gpu: &str,
    ) -> Result<impl Iterator<Item = Result<Record, Error>> + use<'_>, Error> {
        let read = |uid: String| {
            self.read(&uid).map_err(|cause| Error::UnknownHolder(uid, cause.to_string())).transpose()
        };
        Ok(self.holders(gpu)?.into_iter().filter_map(read))
    }

    /// The UIDs of the claims that own any part of a GPU.
    pub fn holders(&self, gpu: &str) -> Result<Vec<String>, Error> {
        empty_if_missing(list(&self.holders_of(gpu)))
    }

    /// Removes a claim's index entries and record. Without `record`, the claim is removed from every GPU's index.
    pub fn release(&self, uid: &str, record: Option<&Record>) -> Result<(), Error> {
        let gpus = match record {
            // A VFIO claim may have begun before NVML had told its GPU's UUID.
            Some(record) => {
                let by_address = record.vfio().map(|vfio| vfio_uuid(vfio.address));
                record.owned().map(|device| device.uuid.clone()).chain(by_address).collect()
            }
            None => self.indexed_gpus()?,
        };
        let entries = gpus.iter().map(|gpu| self.holders_of(gpu).join(uid));
        entries.chain([self.staging_path(uid), self.record_path(uid)]).try_for_each(|path| remove(&path))
    }

    /// Removes the half-written records that a killed process left behind.
    pub fn remove_leftovers(&self) -> Result<(), Error> {
        for uid in list(&self.directory.join("claims"))?.iter().filter_map(|name| name.strip_suffix(".new")) {
            if let Some(_lock) = self.locks.try_claim(uid)? {
                remove(&self.staging_path(uid))?;
            }
        }
        Ok(())
    }

    /// The title and UID of another claim that holds any of the same hardware. The caller holds the GPU's lock.
    fn conflicting_claim(&self, device: &HeldDevice, uid: &str) -> Result<Option<(String, String)>, Error> {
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
                    // Every other holder is compatible with that share, and therefore with `device`.
                    None if record.owned().any(|theirs| theirs.stands_in_for(device)) => break,
                    None => {}
                },
                // A power cut can leave an index entry without its record.
                Ok(None) => remove(&self.holders_of(&device.uuid).join(other))?,
                Err(error) => return Ok(Some((format!("with UID {other} ({error})"), other))),
            }
        }
        Ok(None)
    }

    /// Writes the record, and then its index entries. The caller holds the locks of the record's GPUs.
    pub fn write(&self, record: &Record) -> Result<(), Error> {
        self.write_record(record)?;
        for (place, gpu) in record.owned_gpus().into_iter().enumerate() {
            let entry = self.holders_of(gpu).join(&record.uid);
            match File::create_new(&entry) {
                Ok(mut first) if place == 0 => {
                    drop(record_file::to_bytes(record).map(|copy| first.write_all(&copy)))
                }
                Ok(_) => {}
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(at(&entry)(error)),
                Err(_) if place == 0 => self.refresh_copy(record),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Writes the record without its index entries. It is synced only if [`Record::must_be_synced`]. A plain claim
    /// changes nothing on the node, and after a power cut the kubelet prepares or unprepares it again.
    pub fn write_record(&self, record: &Record) -> Result<(), Error> {
        if self.read_as_stored(&record.uid).is_ok_and(|stored| stored.as_ref() == Some(record)) {
            return Ok(());
        }
        let path = self.record_path(&record.uid);
        let write = || replace(&path, &record_file::to_bytes(record)?, record.must_be_synced());
        write().map_err(at(&path))
    }

    /// Updates the record's backup. This is best-effort: a failed write does not fail the prepare, and a half-written
    /// backup fails its checksum.
    pub fn refresh_copy(&self, record: &Record) {
        let Some(entry) = record.owned_gpus().first().map(|gpu| self.holders_of(gpu).join(&record.uid))
        else {
            return;
        };
        let refresh = || {
            let (bytes, stored) = (record_file::to_bytes(record)?, fs::read(&entry)?);
            if stored == bytes {
                return Ok(());
            }
            File::options().write(true).truncate(!stored.is_empty()).open(&entry)?.write_all(&bytes)
        };
        let _: io::Result<()> = refresh();
    }

    /// Returns the record's backup. Without a backup, returns a record that holds the whole of each GPU whose index
    /// lists the claim.
    pub fn salvage(&self, uid: &str) -> Result<Record, Error> {
        let mut gpus = self.indexed_gpus()?;
        gpus.retain(|gpu| self.holders_of(gpu).join(uid).exists());
        let copy =
            gpus.iter().find_map(|gpu| record_file::read(&self.holders_of(gpu).join(uid), uid).ok()?);
        let whole = |uuid| HeldDevice { uuid, ..Default::default() };
        Ok(copy.unwrap_or_else(|| Record::salvaged(uid, gpus.into_iter().map(whole).collect())))
    }

    /// Hard-links the damaged record into `damaged/`, which takes no disk space, and returns the link's path.
    pub fn set_aside(&self, uid: &str) -> Result<PathBuf, Error> {
        let directory = self.directory.join("damaged");
        let mut kept: Vec<_> = list(&directory)?.into_iter().map(|name| directory.join(name)).collect();
        kept.sort_by_cached_key(|path| {
            std::cmp::Reverse(path.metadata().and_then(|file| file.modified()).ok())
        });
        let place = directory.join(format!("{uid}.json"));
        kept.iter().skip(KEPT_DAMAGED - 1).chain([&place]).for_each(|path| drop(fs::remove_file(path)));
        fs::hard_link(self.record_path(uid), &place).map_err(at(&place))?;
        Ok(place)
    }

    pub(crate) fn record_path(&self, uid: &str) -> PathBuf {
        self.directory.join(format!("claims/{uid}.json"))
    }

    fn staging_path(&self, uid: &str) -> PathBuf {
        self.record_path(uid).with_extension(STAGING)
    }

    fn holders_of(&self, gpu: &str) -> PathBuf {
        self.directory.join("holders").join(gpu)
    }
}
