//! The state directory of the driver `compute-domain.nvidia.com`: `claims/<UID>.json` is each claim's record.
//!
//! No record is synced, because a power cut ends the claim's containers, and the kubelet then prepares the claim again.

use std::path::{Path, PathBuf};
use std::{fs, io};

use model::DriverName;
use model::domains::DomainClaim;

use crate::device_metadata::DeviceMetadata;
use crate::envelope::StoredFile;
use crate::error::{Error, Unreadable, at};
use crate::files::{empty_if_missing, list_stems, remove};
use crate::locks::Locks;

const SERVING: &str = "serving";

#[derive(Clone)]
pub struct DomainClaims {
    pub directory: PathBuf,
    pub locks: Locks,
    pub device_metadata: DeviceMetadata,
}

impl DomainClaims {
    /// The entries that the store keeps in the directory, with the locks last.
    pub const ENTRIES: [&str; 4] = ["claims", "metadata", SERVING, "locks"];

    /// Returns the store under the kubelet's `plugins` directory. This does no I/O.
    pub fn new(plugins: &Path) -> Self {
        let directory = plugins.join(DriverName::COMPUTE_DOMAIN.0);
        Self {
            locks: Locks { directory: directory.join("locks") },
            device_metadata: DeviceMetadata { directory: directory.join("metadata") },
            directory,
        }
    }

    pub fn create(&self) -> Result<(), Error> {
        for path in [&self.directory.join("claims"), &self.locks.directory] {
            fs::create_dir_all(path).map_err(at(path))?;
        }
        self.locks.reserve();
        Ok(())
    }

    /// The file of a claim's record. The caller holds the claim's lock to change it.
    pub fn record(&self, uid: &str) -> StoredFile<DomainClaim> {
        StoredFile::new(self.directory.join(format!("claims/{uid}.json")), false)
    }

    /// Reads a claim's record. A damaged record counts as none, because only a power cut damages one.
    pub fn read(&self, uid: &str) -> Result<Option<DomainClaim>, Error> {
        let is_damage = |cause: &io::Error| {
            matches!(cause.get_ref().and_then(|inner| inner.downcast_ref()), Some(Unreadable::Damaged(_)))
        };
        match self.record(uid).read() {
            Err(Error::Io(_, cause)) if is_damage(&cause) => Ok(None),
            other => other,
        }
    }

    pub fn uids(&self) -> Result<Vec<String>, Error> {
        empty_if_missing(list_stems(&self.directory.join("claims")))
    }

    /// The records of the boot with this ID. It fails if any record can't be read.
    pub fn of_boot(&self, boot_id: &str) -> Result<Vec<DomainClaim>, Error> {
        let records = self.uids()?.into_iter().filter_map(|uid| self.record(&uid).read().transpose());
        records.filter(|record| !record.as_ref().is_ok_and(|record| record.boot_id != boot_id)).collect()
    }

    /// Whether this driver has served the node since another driver last did.
    pub fn is_serving(&self) -> bool {
        self.directory.join(SERVING).exists()
    }

    pub fn set_serving(&self, is_serving: bool) -> Result<(), Error> {
        let path = self.directory.join(SERVING);
        if is_serving { fs::write(&path, "").map_err(at(&path)) } else { remove(&path) }
    }
}
