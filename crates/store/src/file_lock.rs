//! File locks, which serialise work between threads and between overlapping plugin pods.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use model::hash::fnv1a;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// A file lock that is held until it is dropped or the process dies.
pub struct Lock {
    file: File,
    /// The offset of the locked byte. `None` if the whole file is locked.
    byte: Option<i64>,
}

impl Lock {
    pub fn wait(file: File) -> io::Result<Self> {
        file.lock()?;
        Ok(Self { file, byte: None })
    }

    pub fn if_free(file: File) -> io::Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { file, byte: None })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Tries to lock the byte that `name` hashes to. One empty file thus serves any number of names, even on a full
    /// disk.
    pub fn name_if_free(file: File, name: &str) -> io::Result<Option<Self>> {
        let byte = byte_of(name);
        match set_byte_lock(&file, byte, libc::F_WRLCK) {
            Ok(()) => Ok(Some(Self { file, byte: Some(byte) })),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing the file would not release the lock while a newly forked child has a copy of the descriptor.
        match self.byte {
            Some(byte) => drop(set_byte_lock(&self.file, byte, libc::F_UNLCK)),
            None => drop(self.file.unlock()),
        }
    }
}

pub fn open_file(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

pub fn open_directory(path: &Path) -> io::Result<File> {
    File::open(path).or_else(|_| fs::create_dir_all(path).and_then(|()| File::open(path)))
}

fn byte_of(name: &str) -> i64 {
    (fnv1a(name.as_bytes()) >> 1).cast_signed()
}

/// Sets an OFD lock, which belongs to the open file and not to the process, so it also excludes other threads.
fn set_byte_lock(file: &File, byte: i64, kind: libc::c_int) -> nix::Result<()> {
    let l_type = kind.try_into().map_err(|_| Errno::EINVAL)?;
    let range = libc::flock { l_type, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_SETLK(&range)).map(drop)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    fn try_name(directory: &Path, name: &str) -> Option<Lock> {
        Lock::name_if_free(open_file(&directory.join("names")).unwrap(), name).unwrap()
    }

    #[test]
    fn a_name_has_one_holder_at_a_time_and_holds_up_no_other() {
        let (directory, is_held) = (tempfile::tempdir().unwrap(), AtomicBool::new(false));
        let _other = try_name(directory.path(), "b").unwrap();
        let contend = || {
            for _lock in std::iter::repeat_with(|| try_name(directory.path(), "a")).flatten().take(300) {
                assert!(!is_held.swap(true, Ordering::SeqCst));
                std::thread::yield_now();
                is_held.store(false, Ordering::SeqCst);
            }
        };
        assert!(try_name(directory.path(), "a").is_some());
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(contend))));
        assert!(try_name(directory.path(), "b").is_none());
    }

    #[test]
    fn a_lock_ends_when_dropped_although_a_child_has_its_descriptor() {
        let directory = tempfile::tempdir().unwrap();
        let try_whole = || Lock::if_free(open_directory(directory.path()).unwrap()).unwrap();
        let locks = [try_name(directory.path(), "a").unwrap(), try_whole().unwrap()];
        let _copies = locks.each_ref().map(|lock| lock.file.try_clone().unwrap());
        assert!(try_name(directory.path(), "a").is_none() && try_whole().is_none());
        drop(locks);
        assert!(try_name(directory.path(), "a").is_some() && try_whole().is_some());
    }

    #[test]
    fn every_release_locks_the_same_byte_for_a_name() {
        assert_eq!(byte_of("a"), 0x57b1_ee26_4300_f646);
    }
}
