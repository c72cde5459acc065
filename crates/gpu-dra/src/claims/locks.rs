//! File locks, which order work across threads and across overlapping plugin pods alike.
//!
//! They are taken in this order: a claim's, its GPUs' by UUID, then NVML's or the base spec's.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};

/// A lock file that is kept for when no new one can be made.
const SPARE: &str = "spare";

/// Held until dropped, or until the process dies.
pub struct Lock {
    _file: File,
    /// Claims come and go, so their lock files must too.
    remove: Option<PathBuf>,
}

impl Lock {
    /// Blocks until it has the lock of a file that stays.
    pub fn wait(path: &Path) -> io::Result<Self> {
        Self::wait_on(open(path)?)
    }

    /// The same for a directory.
    pub fn wait_on_directory(path: &Path) -> io::Result<Self> {
        Self::wait_on(File::open(path).or_else(|_| fs::create_dir_all(path).and_then(|()| File::open(path)))?)
    }

    fn wait_on(file: File) -> io::Result<Self> {
        file.lock()?;
        Ok(Self { _file: file, remove: None })
    }

    /// Takes a lock whose file exists only while it is held. Dropping the future gives up the wait.
    pub async fn transient(path: &Path, longest_pause: Duration) -> io::Result<Self> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(lock) = Self::try_transient(path)? {
                return Ok(lock);
            }
            tokio::time::sleep(pause).await;
            pause = longest_pause.min(pause * 2);
        }
    }

    pub fn try_transient(path: &Path) -> io::Result<Option<Self>> {
        let file = open(path).or_else(|error| match error.kind() {
            // An unprepare has to work on a disk without a free inode, since it frees some.
            ErrorKind::StorageFull => {
                move_to_free_name(&path.with_file_name(SPARE), path).or(Err(error)).and_then(|()| open(path))
            }
            _ => Err(error),
        })?;
        // The holder before may have taken the file away since it was opened.
        let is_in_place = || {
            Ok::<_, io::Error>(Some(file.metadata()?.ino()) == path.metadata().ok().map(|named| named.ino()))
        };
        match file.try_lock() {
            Ok(()) if is_in_place()? => Ok(Some(Self { _file: file, remove: Some(path.into()) })),
            Ok(()) | Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Has the file stay, so that the next holder needs no room on the disk.
    pub fn lasting(mut self) -> Self {
        self.remove = None;
        self
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(path) = &self.remove {
            let _ = move_to_free_name(path, &path.with_file_name(SPARE)).or_else(|_| fs::remove_file(path));
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

fn move_to_free_name(from: &Path, to: &Path) -> io::Result<()> {
    Ok(renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    fn a_transient_lock_has_one_holder_and_leaves_no_file() {
        let directory = tempfile::tempdir().unwrap();
        let (path, is_held) = (directory.path().join("lock"), AtomicBool::new(false));
        let contend = || {
            for _lock in std::iter::repeat_with(|| Lock::try_transient(&path).unwrap()).flatten().take(300) {
                assert!(!is_held.swap(true, Ordering::SeqCst));
                std::thread::yield_now();
                is_held.store(false, Ordering::SeqCst);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(contend))));
        assert!(!path.exists());
    }
}
