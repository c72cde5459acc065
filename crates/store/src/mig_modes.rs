//! What the plugin has learnt about each GPU's MIG mode.
//!
//! ```text
//! mig/<GPU UUID>        an empty file: this driver has put the GPU into MIG mode
//! mig/<GPU UUID>.fixed  the boot in which the GPU refused to change its mode without a reset
//! ```

use std::fs::{self, File};
use std::path::PathBuf;

use crate::changes::Changes;
use crate::error::{Error, at};
use crate::files::{remove, sync_parent};

#[derive(Clone)]
pub struct MigModes {
    pub(crate) directory: PathBuf,
    pub(crate) changes: Changes,
}

impl MigModes {
    /// Whether this driver has put the GPU into MIG mode, and has not seen it leave that mode since.
    pub fn is_ours(&self, gpu: &str) -> bool {
        self.directory.join(gpu).try_exists().unwrap_or(true)
    }

    pub fn set_ours(&self, gpu: &str, is_ours: bool) -> Result<(), Error> {
        let path = self.directory.join(gpu);
        if is_ours {
            File::create(&path).and_then(|_| sync_parent(&path)).map_err(at(&path))
        } else {
            remove(&path)
        }
    }

    pub fn is_fixed(&self, gpu: &str, boot_id: &str) -> bool {
        fs::read_to_string(self.directory.join(format!("{gpu}.fixed")))
            .is_ok_and(|fixed_in| fixed_in == boot_id)
    }

    pub fn note_fixed(&self, gpu: &str, boot_id: &str) -> Result<(), Error> {
        let path = self.directory.join(format!("{gpu}.fixed"));
        fs::write(&path, boot_id).map_err(at(&path))?;
        self.changes.note();
        Ok(())
    }
}
