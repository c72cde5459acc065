//! Mounts the library volume at `/usr/local/nvidia`, without hiding the pod's own mounts.

use std::io;
use std::path::Path;

use driver_volume::{Entry, MOUNT_POINT, Manifest};
use rustix::mount::{MountPropagationFlags, mount_bind_recursive, mount_change};

use crate::arguments::Setup;
use crate::error::Error;
use crate::rootfs::{Directory, Rootfs, identity, is_same};

/// The library volume, as the container sees it.
pub(crate) struct Volume {
    pub(crate) manifest: Manifest,
    /// The container path at which the whole volume is visible.
    pub(crate) path: String,
    identity: (u64, u64),
}

impl Volume {
    pub(crate) fn read(setup: &Setup) -> Result<Self, Error> {
        let path = if setup.is_staged { Setup::staged_volume() } else { MOUNT_POINT.into() };
        let read = || {
            Ok(Self { manifest: Manifest::read(&setup.volume)?, path, identity: identity(&setup.volume)? })
        };
        read().map_err(|cause| Error::Volume(setup.volume.clone(), cause))
    }

    /// Opens the volume's top directory in the container, and checks that the image has not redirected the
    /// path.
    pub(crate) fn open(&self, rootfs: &Rootfs) -> io::Result<Entry> {
        let top = rootfs.root.resolve(&self.path)?;
        if identity(&top.descriptor_path())? != self.identity {
            return Err(io::Error::other("something else is mounted in its place"));
        }
        Ok(top)
    }

    /// Whether a file or directory is inside the volume, through any of its mounts.
    pub(crate) fn holds(&self, rootfs: &Rootfs, file: &Entry) -> bool {
        let mut above = file.path().ancestors().filter_map(|path| rootfs.root.resolve(path).ok());
        above.any(|directory| identity(&directory.descriptor_path()).is_ok_and(|it| it == self.identity))
    }

    /// Makes the volume's mount private and read-only, before the hook mounts over it or binds it elsewhere.
    pub(crate) fn make_read_only(&self, rootfs: &Rootfs) -> io::Result<()> {
        let top = self.open(rootfs)?;
        // With bidirectional mount propagation, the hook's mounts would otherwise reach the host.
        mount_change(top.descriptor_path(), MountPropagationFlags::PRIVATE)?;
        crate::bind::make_read_only(&top)
    }

    /// Mounts a staged volume at [`MOUNT_POINT`]. If that directory already has files, links to the volume's
    /// files are added beside them. A pod's mount at or above that path is left as it is.
    pub(crate) fn publish(&mut self, rootfs: &Rootfs) -> io::Result<()> {
        let top = self.open(rootfs)?;
        if !rootfs.root.resolve(MOUNT_POINT).is_ok_and(|there| is_same(&there, &top)) {
            let place = rootfs.directory(MOUNT_POINT)?;
            if !place.entry().list()?.is_empty() {
                return add_links(rootfs, &place, self.path.as_ref());
            }
            mount_bind_recursive(top.descriptor_path(), place.entry().descriptor_path())?;
        }
        self.path = MOUNT_POINT.into();
        Ok(())
    }
}

fn add_links(rootfs: &Rootfs, place: &Directory, source: &Path) -> io::Result<()> {
    for name in rootfs.root.resolve(source)?.list()?.iter().filter(|name| !name.starts_with('.')) {
        let (own, theirs) = (source.join(name), place.entry().path().join(name));
        match rootfs.root.resolve(&theirs) {
            Ok(mounted) if !rootfs.is_image(&mounted) => {}
            Ok(directory) if directory.is_directory() && rootfs.root.resolve(&own)?.is_directory() => {
                add_links(rootfs, &rootfs.directory(theirs)?, &own)?;
            }
            _ => place.link(name, &own.to_string_lossy())?,
        }
    }
    Ok(())
}
