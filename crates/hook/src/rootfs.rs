//! All of the hook's writes to the image. They never open an existing file, and never go to a pod's volume.

use std::cell::OnceCell;
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use driver_volume::{Entry, Root};
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::MountFlags;

use crate::error::Error;
use crate::oci::{Config, Mount};

pub(crate) const NO_SUID_DEV_EXEC: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

pub(crate) struct Rootfs {
    pub(crate) root: Root,
    mount: u64,
    label: String,
    configured: Vec<Mount>,
    mounted: OnceCell<Vec<Mounted>>,
}

/// One of the container's mounts, as the runtime has made it.
pub(crate) struct Mounted {
    pub(crate) config: Mount,
    pub(crate) top: Entry,
    pub(crate) id: u64,
}

impl Rootfs {
    pub(crate) fn open(path: &Path, config: &Config) -> Result<Self, Error> {
        let open = || {
            let root = Root::open(path)?;
            let top = root.resolve("/")?;
            if identity(&top.descriptor_path())? == identity(Path::new("/"))? {
                return Err(io::Error::other("it is the host's root"));
            }
            Ok(Self {
                mount: mount_of(top.as_fd())?,
                root,
                label: config.linux.mount_label.clone(),
                configured: config.mounts.clone(),
                mounted: OnceCell::new(),
            })
        };
        rustix::process::umask(Mode::from_raw_mode(0o022));
        open().map_err(|cause| Error::Rootfs(path.into(), cause))
    }

    /// The container's mounts. Resolved on first use, because most containers never need them.
    pub(crate) fn mounts(&self) -> &[Mounted] {
        let find = |config: &Mount| {
            let top = self.root.resolve(&config.destination).ok()?;
            Some(Mounted { id: mount_of(top.as_fd()).ok()?, top, config: config.clone() })
        };
        self.mounted.get_or_init(|| self.configured.iter().filter_map(find).collect())
    }

    /// The configuration of the mount that `entry` is on. If several entries resolve to that mount, the last
    /// one wins.
    pub(crate) fn mount_with(&self, entry: impl AsFd) -> Option<&Mount> {
        let id = mount_of(entry.as_fd()).ok()?;
        self.mounts().iter().rfind(|mounted| mounted.id == id).map(|mounted| &mounted.config)
    }

    /// Whether `entry` is on the image's own filesystem, and not on a mount.
    pub(crate) fn is_image(&self, entry: impl AsFd) -> bool {
        mount_of(entry.as_fd()).is_ok_and(|id| id == self.mount)
    }

    pub(crate) fn has(&self, path: impl AsRef<Path>) -> bool {
        self.root.resolve(path).is_ok()
    }

    /// Mounts a small private tmpfs over a directory.
    pub(crate) fn mount_scratch(&self, directory: &Entry) -> io::Result<()> {
        let context =
            if self.label.is_empty() { String::new() } else { format!(",context=\"{}\"", self.label) };
        let options = CString::new(format!("size=1m,mode=755{context}"))?;
        Ok(rustix::mount::mount(
            "tmpfs",
            directory.descriptor_path(),
            "tmpfs",
            NO_SUID_DEV_EXEC,
            options.as_c_str(),
        )?)
    }

    /// Opens or creates a directory of the image. Fails inside a pod's volume, which the hook must not write
    /// to.
    pub(crate) fn directory(&self, path: impl AsRef<Path>) -> io::Result<Directory> {
        self.directory_where(path.as_ref(), |directory| self.is_image(directory))
    }

    /// Like [`Self::directory`], but also accepts a tmpfs that ends with the container, such as Podman's
    /// `/run`.
    pub(crate) fn directory_or_tmpfs(&self, path: impl AsRef<Path>) -> io::Result<Directory> {
        self.directory_where(path.as_ref(), |directory| {
            self.is_image(directory) || self.mount_with(directory).is_some_and(Mount::is_new_tmpfs)
        })
    }

    fn directory_where(
        &self,
        path: &Path,
        may_write: impl Fn(BorrowedFd<'_>) -> bool,
    ) -> io::Result<Directory> {
        let check = |directory: BorrowedFd<'_>| {
            may_write(directory).then_some(()).ok_or_else(|| io::Error::other("it is in a mounted volume"))
        };
        let entry = self.root.resolve_or(path, |parent, name| {
            check(parent)?;
            Ok(rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))?)
        })?;
        if !entry.is_directory() {
            return Err(Errno::NOTDIR.into());
        }
        check(entry.as_fd())?;
        Ok(Directory(entry))
    }
}

pub(crate) struct Directory(Entry);

impl Directory {
    pub(crate) fn entry(&self) -> &Entry {
        &self.0
    }

    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }

    /// Replaces `name` with a new file. An existing file of that name is never opened.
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
        // A name made from the clock, so that the image cannot have created it in advance.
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

/// Equal for two paths that lead to the same file.
pub(crate) fn identity(path: &Path) -> io::Result<(u64, u64)> {
    path.metadata().map(|found| (found.dev(), found.ino()))
}

pub(crate) fn is_same(one: &Entry, other: &Entry) -> bool {
    identity(&one.descriptor_path()).is_ok_and(|one| identity(&other.descriptor_path()).ok() == Some(one))
}

/// The ID of the mount that a descriptor is on. The device number would not do, because a bind mount shares
/// its source's.
pub(crate) fn mount_of(descriptor: BorrowedFd<'_>) -> io::Result<u64> {
    if let Ok(found) =
        statx(descriptor, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)
        && found.stx_mask & StatxFlags::MNT_ID.bits() != 0
    {
        return Ok(found.stx_mnt_id);
    }
    // Before Linux 5.8, only this slower file has it.
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    id.ok_or_else(|| io::Error::other("the kernel gives no mount ID"))
}
