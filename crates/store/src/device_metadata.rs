//! The files that describe each request's devices to its containers: `metadata/<claim UID>/<request>.json`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::error::{Error, at};
use crate::files::{list, remove_tree, replace};

#[derive(Clone)]
pub struct DeviceMetadata {
    pub(crate) directory: PathBuf,
}

impl DeviceMetadata {
    pub fn path(&self, uid: &str, request: &str) -> PathBuf {
        self.directory.join(uid).join(format!("{request}.json"))
    }

    /// Writes a request's file unless it has this content, and returns its path. The caller holds the claim's lock.
    pub fn write(&self, uid: &str, request: &str, content: &[u8]) -> Result<PathBuf, Error> {
        let path = self.path(uid, request);
        let write = || {
            if !fs::read(&path).is_ok_and(|stored| stored == content) {
                fs::create_dir_all(self.directory.join(uid))?;
                replace(&path, content, false)?;
            }
            // The container may run as any user.
            fs::set_permissions(&path, Permissions::from_mode(0o644))
        };
        write().map_err(at(&path))?;
        Ok(path)
    }

    /// The claims that have files.
    pub fn uids(&self) -> Result<Vec<String>, Error> {
        list(&self.directory)
    }

    pub fn remove(&self, uid: &str) -> Result<(), Error> {
        remove_tree(&self.directory.join(uid))
    }
}
