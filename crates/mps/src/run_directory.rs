//! One daemon's run directory: its pipes, shared memory, log and status report.

use std::ffi::CString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::files::{self, TRAVERSE_ONLY, failed_to, if_exists};

/// Clients may run as any user.
const WORLD_WRITABLE: u32 = 0o1777;
/// The tmpfs size of the pipe and log directories, so that neither a client nor the daemon can fill the
/// host's disk.
const SMALL_MIB: u64 = 4;

pub(crate) struct RunDirectory(PathBuf);

/// The result of the daemon's last start.
#[derive(Serialize, Deserialize)]
struct Report {
    /// The text of the spec that it is about. The plugin and the MPS pod may be of different releases.
    #[serde(rename = "wish")]
    spec: String,
    failure: Option<String>,
}

impl RunDirectory {
    pub(crate) fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn pipe(&self) -> PathBuf {
        self.0.join("pipe")
    }

    pub(crate) fn shm(&self) -> PathBuf {
        self.0.join("shm")
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    /// Creates the directory and locks it. `None` if another process holds the lock, or has just removed the
    /// directory.
    pub(crate) fn create_and_lock(&self) -> Result<Option<File>, Error> {
        files::make_directory(&self.0, TRAVERSE_ONLY)?;
        self.try_lock()
    }

    /// Prepares the subdirectories for a start. Existing ones are reused, because containers have them
    /// mounted.
    pub(crate) fn prepare(&self, shm_mib: u64, may_mount: bool) -> Result<(), Error> {
        for (path, mode, mib) in [
            (self.pipe(), WORLD_WRITABLE, SMALL_MIB),
            (self.shm(), WORLD_WRITABLE, shm_mib),
            (self.log(), 0o755, SMALL_MIB),
        ] {
            files::make_directory(&path, mode)?;
            if may_mount {
                self.mount_tmpfs(&path, mode, mib).map_err(failed_to("mount a tmpfs at", &path))?;
            }
            driver_volume::share_with_containers(&path).map_err(failed_to("label", &path))?;
        }
        // Empty the directories: the daemon runs as root, and would follow a symlink that a client left in
        // place of one of its files.
        [self.pipe(), self.log()].iter().try_for_each(|path| empty(path).map_err(failed_to("empty", path)))
    }

    /// The caller must hold the directory's lock.
    fn remove(&self) -> Result<(), Error> {
        for path in [self.pipe(), self.shm(), self.log()] {
            while rustix::mount::unmount(&path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        }
        if_exists(fs::remove_dir_all(&self.0)).map(drop).map_err(failed_to("remove", &self.0))
    }

    /// Removes the directory unless a process holds its lock. Returns whether the directory is gone.
    pub(crate) fn remove_if_abandoned(&self) -> Result<bool, Error> {
        if let Some(_lock) = self.try_lock()? {
            self.remove()?;
        }
        Ok(!self.0.try_exists().map_err(failed_to("check for", &self.0))?)
    }

    pub(crate) fn report(&self, spec: &str, outcome: Result<(), &str>) -> Result<(), Error> {
        let report = Report { spec: spec.into(), failure: outcome.err().map(Into::into) };
        let path = self.report_file();
        files::replace(&path, &serde_json::to_string(&report).map_err(failed_to("write", &path))?)
    }

    pub(crate) fn remove_report(&self) -> Result<(), Error> {
        files::remove(&self.report_file())
    }

    pub(crate) fn outcome_of(&self, spec: &str) -> Result<Option<Result<(), String>>, Error> {
        let report =
            files::read(&self.report_file())?.and_then(|text| serde_json::from_str::<Report>(&text).ok());
        Ok(report.filter(|report| report.spec == spec).map(|report| report.failure.map_or(Ok(()), Err)))
    }

    fn report_file(&self) -> PathBuf {
        self.0.join("report")
    }

    fn try_lock(&self) -> Result<Option<File>, Error> {
        let attempt = || {
            let Some(lock) = if_exists(File::open(&self.0))? else { return Ok(None) };
            match lock.try_lock() {
                Ok(()) => Ok((lock.metadata()?.nlink() > 0).then_some(lock)),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(cause)) => Err(cause),
            }
        };
        attempt().map_err(failed_to::<io::Error>("lock", &self.0))
    }

    fn mount_tmpfs(&self, path: &Path, mode: u32, mib: u64) -> io::Result<()> {
        if path.metadata()?.dev() != self.0.metadata()?.dev() {
            return Ok(());
        }
        let options = CString::new(format!("size={mib}m,mode={mode:o}"))?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        Ok(rustix::mount::mount("mps", path, "tmpfs", flags, options.as_c_str())?)
    }
}

fn empty(directory: &Path) -> io::Result<()> {
    fs::read_dir(directory)?.try_for_each(|entry| {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())
        } else {
            fs::remove_file(entry.path())
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_has_the_form_of_the_first_release() {
        let directory = tempfile::tempdir().unwrap();
        let run = RunDirectory::at(directory.path().into());
        run.report("spec", Err("no device")).unwrap();
        let written = fs::read_to_string(run.report_file()).unwrap();
        assert_eq!(written, r#"{"wish":"spec","failure":"no device"}"#);
        assert_eq!(run.outcome_of("spec").unwrap(), Some(Err("no device".into())));
    }
}
