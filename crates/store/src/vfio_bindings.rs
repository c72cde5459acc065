//! `vfio/<PCI address>.json` exists from before a GPU is bound to VFIO until it has been given back.
//!
//! A power cut gives every GPU back. Each file is synced all the same, because a torn one would count in the next boot.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use model::vfio::Binding;
use nvidia::PciAddress;

use crate::envelope::StoredFile;
use crate::error::Error;
use crate::files::{empty_if_missing, list_stems};

#[derive(Clone)]
pub struct VfioBindings {
    pub(crate) directory: PathBuf,
}

impl VfioBindings {
    /// A damaged file counts as a binding of an unknown claim, so that its GPU is never taken for free.
    pub fn get(&self, address: PciAddress, boot_id: &str) -> Result<Option<Binding>, Error> {
        match self.file(address).read() {
            Err(Error::Io(_, cause)) if cause.kind() == ErrorKind::InvalidData => {
                Ok(Some(Binding { boot_id: boot_id.into(), ..Default::default() }))
            }
            stored => Ok(stored?.filter(|binding| binding.boot_id == boot_id)),
        }
    }

    /// The bindings of the current boot. `boot_id` is called only if there is any file.
    pub fn all(&self, boot_id: impl Fn() -> String) -> Result<BTreeMap<PciAddress, Binding>, Error> {
        let read =
            |address| self.get(address, &boot_id()).map(|binding| Some((address, binding?))).transpose();
        let names = empty_if_missing(list_stems(&self.directory))?;
        names.iter().filter_map(|name| read(name.parse().ok()?)).collect()
    }

    /// The caller holds the PCI device's lock to change the file.
    pub fn file(&self, address: PciAddress) -> StoredFile<Binding> {
        StoredFile::new(self.directory.join(format!("{address}.json")), true)
    }
}
