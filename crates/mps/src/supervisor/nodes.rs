//! Creates device nodes. A container's `/dev` is populated at its start, so it lacks the nodes of later MIG
//! partitions.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{CWD, FileType, Mode};

use crate::DeviceNode;
use crate::error::Error;
use crate::files::{self, failed_to};

/// Serializes node creation, because daemons share nodes such as `nvidiactl`.
static MAKING: Mutex<()> = Mutex::new(());

/// Creates a node that any user may open, because an MPS server runs as its client's user.
pub(super) fn make(dev: &Path, node: &DeviceNode) -> Result<(), Error> {
    let _making = MAKING.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(path) = node.below_dev().map(|rest| dev.join(rest)) else { return Ok(()) };
    let number = rustix::fs::makedev(node.major, node.minor);
    if let Some(parent) = path.parent().filter(|parent| !parent.is_dir()) {
        files::make_directory(parent, 0o755)?;
    }
    if !path
        .symlink_metadata()
        .is_ok_and(|found| found.file_type().is_char_device() && found.rdev() == number)
    {
        files::remove(&path)?;
        rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), number)
            .map_err(failed_to("make the device node", &path))?;
    }
    fs::set_permissions(&path, Permissions::from_mode(0o666))
        .map_err(failed_to("set the permissions of", &path))
}
