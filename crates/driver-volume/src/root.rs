//! Path resolution that can't leave a directory tree.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;
const MAX_DIRECTORY_ENTRIES: usize = 100_000;

/// A directory that stands for `/`: absolute links and `..` resolve inside it.
///
/// This matches `openat2` with `RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS`, but resolves one component at a
/// time. That works before Linux 5.6 (RHEL 8), and also yields the resolved path.
#[derive(Debug)]
pub struct Root {
    directory: OwnedFd,
}

/// A resolved file or directory. It is held by descriptor, so later changes to the tree cannot redirect it.
#[derive(Debug)]
pub struct Entry {
    handle: OwnedFd,
    path: PathBuf,
    file_type: FileType,
}

impl Root {
    /// Opens `directory`, which is itself resolved in the ordinary way.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self { directory: rustix::fs::open(directory, flags, Mode::empty())? })
    }

    /// Follows `path` and every link on it.
    pub fn resolve(&self, path: impl AsRef<Path>) -> io::Result<Entry> {
        self.resolve_or(path, |_, _| Err(Errno::NOENT.into()))
    }

    /// Like [`resolve`](Self::resolve), but calls `create` for each missing component.
    pub fn resolve_or(
        &self,
        path: impl AsRef<Path>,
        mut create: impl FnMut(BorrowedFd<'_>, &OsStr) -> io::Result<()>,
    ) -> io::Result<Entry> {
        let mut pending = names_in_reverse(path.as_ref());
        let mut trail: Vec<(OsString, OwnedFd, FileType)> = Vec::new();
        let mut links = 0;
        while let Some(name) = pending.pop() {
            if name == ".." {
                trail.pop();
                continue;
            }
            let parent = trail.last().map_or(self.directory.as_fd(), |(_, handle, _)| handle.as_fd());
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let open = || rustix::fs::openat(parent, &name, flags, Mode::empty());
            let handle = match open() {
                Err(Errno::NOENT) => create(parent, &name).and_then(|()| Ok(open()?))?,
                other => other?,
            };
            let file_type = FileType::from_raw_mode(rustix::fs::fstat(&handle)?.st_mode);
            if file_type != FileType::Symlink {
                trail.push((name, handle, file_type));
                continue;
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            let target = rustix::fs::readlinkat(&handle, "", Vec::new())?;
            let target = Path::new(OsStr::from_bytes(target.as_bytes()));
            if target.is_absolute() {
                trail.clear();
            }
            pending.extend(names_in_reverse(target));
        }

        let path =
            std::iter::once(OsStr::new("/")).chain(trail.iter().map(|(name, ..)| name.as_os_str())).collect();
        Ok(match trail.pop() {
            Some((_, handle, file_type)) => Entry { handle, path, file_type },
            None => Entry { handle: self.directory.try_clone()?, path, file_type: FileType::Directory },
        })
    }

    /// Reads a regular file of at most `limit` bytes.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
        self.resolve(path)?.read(limit)
    }
}

impl Entry {
    /// Its absolute path inside the root, with no links left.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The last part of its path, or `""` if that is not UTF-8.
    pub fn name(&self) -> &str {
        self.path.file_name().and_then(OsStr::to_str).unwrap_or_default()
    }

    /// Whether it is a directory.
    pub fn is_directory(&self) -> bool {
        self.file_type == FileType::Directory
    }

    /// A path that leads this process to exactly this entry, for calls that take no descriptor.
    pub fn descriptor_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
    }

    /// Opens a regular file. Other types are refused without opening: a FIFO would block, and opening a
    /// device has side effects.
    pub fn open(&self) -> io::Result<File> {
        if self.file_type != FileType::RegularFile {
            return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
        }
        File::open(self.descriptor_path())
    }

    /// Reads a regular file of at most `limit` bytes.
    pub fn read(&self, limit: u64) -> io::Result<Vec<u8>> {
        let too_large =
            || io::Error::new(ErrorKind::FileTooLarge, format!("over the limit of {limit} bytes"));
        let file = self.open()?;
        let size = file.metadata()?.len();
        if size > limit {
            return Err(too_large());
        }
        // Files in /proc have no size, and any file may grow.
        let mut bytes = Vec::with_capacity(usize::try_from(size).unwrap_or(0) + 1);
        file.take(limit + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit { Err(too_large()) } else { Ok(bytes) }
    }

    /// A directory's UTF-8 names, sorted.
    pub fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for (count, entry) in std::fs::read_dir(self.descriptor_path())?.enumerate() {
            if count == MAX_DIRECTORY_ENTRIES {
                return Err(io::Error::other(format!("over the limit of {MAX_DIRECTORY_ENTRIES} entries")));
            }
            names.extend(entry?.file_name().into_string());
        }
        names.sort();
        Ok(names)
    }
}

impl AsFd for Entry {
    /// An `O_PATH` descriptor: good for `fstat`, and as the directory of an `*at` call.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

fn names_in_reverse(path: &Path) -> Vec<OsString> {
    let is_step = |component: &Component| matches!(component, Component::Normal(_) | Component::ParentDir);
    path.components().rev().filter(is_step).map(|component| component.as_os_str().to_owned()).collect()
}
