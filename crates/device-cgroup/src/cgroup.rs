//! A directory of the cgroup v2 hierarchy.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::{Error, sys};

/// A cgroup's ID, which is its inode number. The ID is the same in every namespace, and is not reused before
/// a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CgroupId(pub u64);

/// The path of a cgroup, which need not exist. Get one from a [`Hierarchy`](crate::Hierarchy).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(pub(crate) PathBuf);

impl Cgroup {
    /// The cgroup's directory.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A cgroup below this one. A leading `/` is ignored.
    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        Self(self.0.join(path.strip_prefix("/").unwrap_or(path)))
    }

    /// The cgroups above this one, nearest first, up to the top of the mount.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        self.0.ancestors().skip(1).take_while(|path| is_cgroup_v2(path)).map(|path| Self(path.into()))
    }

    /// The cgroup's ID, or [`Error::NoCgroup`].
    pub fn id(&self) -> Result<CgroupId, Error> {
        let metadata = fs::metadata(&self.0).map_err(Error::of_file("stat", &self.0))?;
        metadata.is_dir().then(|| CgroupId(metadata.ino())).ok_or_else(|| Error::NoCgroup(self.0.clone()))
    }

    /// Every cgroup below this one. The kernel's listing can miss a cgroup if a sibling is removed at the
    /// same time.
    pub fn descendants(&self) -> Result<BTreeMap<CgroupId, Self>, Error> {
        let (mut found, mut unread) = (BTreeMap::new(), self.children()?);
        while let Some((id, cgroup)) = unread.pop() {
            match cgroup.children() {
                Err(Error::NoCgroup(_)) => continue,
                children => unread.extend(children?),
            }
            found.insert(id, cgroup);
        }
        Ok(found)
    }

    fn children(&self) -> Result<Vec<(CgroupId, Self)>, Error> {
        let read = || -> io::Result<_> {
            let mut children = Vec::new();
            for entry in fs::read_dir(&self.0)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    children.push((CgroupId(entry.ino()), Self(entry.path())));
                }
            }
            Ok(children)
        };
        read().map_err(Error::of_file("list", &self.0))
    }

    /// Whether any cgroup of this hierarchy has the ID.
    pub(crate) fn has_id(&self, id: CgroupId) -> Result<bool, Error> {
        sys::cgroup_exists(&self.open()?, id.0)
            .map_err(Error::of_file("look up a cgroup ID through", &self.0))
    }

    pub(crate) fn open(&self) -> Result<File, Error> {
        File::open(&self.0).map_err(Error::of_file("open", &self.0))
    }
}

pub(crate) fn is_cgroup_v2(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|filesystem| filesystem.f_type == libc::CGROUP2_SUPER_MAGIC)
}
