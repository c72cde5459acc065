//! The only way in which the hook writes to the image: new names, in its own filesystem.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use driver_volume::{Entry, Root};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::MountFlags;

pub(crate) const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

pub(crate) struct Rootfs {
    pub(crate) root: Root,
    mount: u64,
    label: String,
}

impl Rootfs {
    pub(crate) fn open(path: &Path, mount_label: &str) -> io::Result<Self> {
        let root = Root::open(path)?;
        let top = root.resolve("/")?;
        let identity = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino()));
        if identity(&top.descriptor_path())? == identity(Path::new("/"))? {
            return Err(io::Error::other("it is the host's root"));
        }
        Ok(Self { mount: mount_of(top.as_fd())?, root, label: mount_label.into() })
    }

    pub(crate) fn has(&self, path: impl AsRef<Path>) -> bool {
        self.root.resolve(path).is_ok()
    }

    /// Covers a directory with a small filesystem that only this container has.
    pub(crate) fn mount_scratch(&self, directory: &Entry) -> io::Result<()> {
        let context =
            if self.label.is_empty() { String::new() } else { format!(",context=\"{}\"", self.label) };
        let options = CString::new(format!("size=1m,mode=755{context}"))?;
        Ok(rustix::mount::mount("tmpfs", directory.descriptor_path(), "tmpfs", INERT, options.as_c_str())?)
    }

    /// A directory that may be written, made if need be.
    pub(crate) fn directory(&self, path: impl AsRef<Path>) -> io::Result<Directory> {
        let entry = self.root.resolve_or(path, |parent, name| {
            self.check_is_image(parent)?;
            Ok(rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))?)
        })?;
        if !entry.is_directory() {
            return Err(Errno::NOTDIR.into());
        }
        self.check_is_image(entry.as_fd())?;
        Ok(Directory(entry))
    }

    /// The pod's volumes are mounted already, and they outlive the container.
    fn check_is_image(&self, directory: BorrowedFd<'_>) -> io::Result<()> {
        if mount_of(directory)? == self.mount {
            Ok(())
        } else {
            Err(io::Error::other("it is in a mounted volume"))
        }
    }
}

pub(crate) struct Directory(Entry);

impl Directory {
    /// Makes `name` a new file. What had the name before is never opened.
    pub(crate) fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        self.replace(name.as_ref(), |temporary| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(&self.0, temporary, flags, Mode::empty())?);
            rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))?;
            file.write_all(content)
        })
    }

    /// Makes `name` a link to `target`.
    pub(crate) fn link(&self, name: impl AsRef<OsStr>, target: &str) -> io::Result<()> {
        match rustix::fs::symlinkat(target, &self.0, name.as_ref()) {
            Err(Errno::EXIST) => {
                self.replace(name.as_ref(), |new| Ok(rustix::fs::symlinkat(target, &self.0, new)?))
            }
            other => Ok(other?),
        }
    }

    fn replace(&self, name: &OsStr, create: impl Fn(&str) -> io::Result<()>) -> io::Result<()> {
        // The clock gives a name that the image can't have taken in advance.
        let temporary =
            format!(".gpu-dra-{:x}", std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        let replaced =
            create(&temporary).and_then(|()| Ok(rustix::fs::renameat(&self.0, &temporary, &self.0, name)?));
        if replaced.is_err() {
            let _ = rustix::fs::unlinkat(&self.0, &temporary, AtFlags::empty());
        }
        replaced
    }
}

/// A bind mount has its source's device number, so only the mount's ID tells it from the image.
fn mount_of(descriptor: BorrowedFd<'_>) -> io::Result<u64> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    id.ok_or_else(|| io::Error::other("the kernel gives no mount ID"))
}
