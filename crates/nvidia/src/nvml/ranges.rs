//! Locks on byte ranges of an empty file. They are open file description locks, so they exclude threads as
//! well as processes.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

#[derive(Clone, Copy)]
pub(super) enum Mode {
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
}

#[derive(Clone, Copy)]
pub(super) struct Bytes {
    start: i64,
    /// 0 means that the range has no end.
    length: i64,
}

impl Bytes {
    pub(super) const fn one(start: i64) -> Self {
        Self { start, length: 1 }
    }

    pub(super) const fn from(start: i64) -> Self {
        Self { start, length: 0 }
    }

    fn request(self, kind: i16) -> libc::flock {
        libc::flock { l_type: kind, l_whence: 0, l_start: self.start, l_len: self.length, l_pid: 0 }
    }
}

#[expect(clippy::cast_possible_truncation)]
const UNLOCKED: i16 = libc::F_UNLCK as i16;

pub(super) struct RangeLocks(File);

impl RangeLocks {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        File::options().create(true).read(true).append(true).open(path).map(Self)
    }

    /// Takes all of the locks, or none.
    pub(super) fn try_all(&self, wanted: &[(Mode, &[Bytes])]) -> Result<(), TryLockError> {
        let mut each = wanted.iter().flat_map(|(mode, all)| all.iter().map(|bytes| (*mode, *bytes)));
        let taken = each.try_for_each(|(mode, bytes)| self.try_set(mode, bytes));
        if let Err(TryLockError::WouldBlock) = taken {
            self.release().map_err(TryLockError::Error)?;
        }
        taken
    }

    /// Takes one lock, or changes its mode. If that fails, all locks stay as they were.
    pub(super) fn try_set(&self, mode: Mode, bytes: Bytes) -> Result<(), TryLockError> {
        match fcntl(&self.0, FcntlArg::F_OFD_SETLK(&bytes.request(mode as i16))) {
            Ok(_) => Ok(()),
            Err(Errno::EAGAIN | Errno::EACCES) => Err(TryLockError::WouldBlock),
            Err(error) => Err(TryLockError::Error(error.into())),
        }
    }

    /// Whether another holder's lock conflicts with this lock.
    pub(super) fn would_wait(&self, mode: Mode, bytes: Bytes) -> bool {
        let mut request = bytes.request(mode as i16);
        fcntl(&self.0, FcntlArg::F_OFD_GETLK(&mut request)).is_err() || request.l_type != UNLOCKED
    }

    pub(super) fn release(&self) -> io::Result<()> {
        Ok(fcntl(&self.0, FcntlArg::F_OFD_SETLK(&Bytes::from(0).request(UNLOCKED))).map(drop)?)
    }
}

impl Drop for RangeLocks {
    fn drop(&mut self) {
        // Closing the file is not enough, because a child that is being spawned has a copy of the descriptor.
        let _ = self.release();
    }
}
