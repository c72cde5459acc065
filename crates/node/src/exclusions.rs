//! Discovery that leaves chosen GPUs out, and unopened.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nvidia::{Inventory, Kernel, Nvml, NvmlError, PciAddress};

#[derive(Default)]
pub struct Exclusions {
    /// UUIDs and PCI addresses.
    pub entries: Vec<String>,
    /// Every address that a GPU has been seen at. One that is bound to another driver now is no stray.
    seen: BTreeSet<PciAddress>,
    /// By UUID. `/proc` tells that too, but has to wake the GPU for it.
    addresses: BTreeMap<String, PciAddress>,
}

impl Exclusions {
    /// The inventory of the GPUs that are not excluded, and an `Nvml` that opens only those.
    pub fn discover(
        &mut self,
        nvml: &Nvml,
        library: &Path,
        kernel: &Kernel,
    ) -> Result<(Nvml, Inventory), NvmlError> {
        let mut all = kernel.bound_addresses();
        for uuid in self.entries.iter().filter(|entry| entry.starts_with("GPU-")) {
            if !self.addresses.contains_key(uuid) {
                self.addresses.extend(kernel.address_of(uuid).map(|address| (uuid.clone(), address)));
            }
        }
        let narrowed = |exclusions: &Self, all: &[PciAddress]| {
            let others: Vec<_> = all.iter().copied().filter(|address| !exclusions.covers(*address)).collect();
            (others.len() < all.len()).then(|| nvml.only_for(others))
        };
        let first = narrowed(self, &all).unwrap_or(nvml.clone());
        let inventory = self.inventory(&first, library, kernel)?;
        let found = inventory.gpus.iter().filter_map(|gpu| Some((gpu.uuid.clone(), gpu.pci_address?)));
        self.addresses.extend(found.clone());
        all.extend(
            found
                .clone()
                .map(|(_, address)| address)
                .filter(|address| !kernel.bound_addresses().contains(address)),
        );
        self.seen.extend(&all);

        // Where `/proc` did not know a GPU, it took one opening to find out which it is.
        match narrowed(self, &all).filter(|_| found.clone().any(|(_, address)| self.covers(address))) {
            Some(second) => self.inventory(&second, library, kernel).map(|inventory| (second, inventory)),
            None => Ok((first, inventory)),
        }
    }

    fn inventory(&mut self, nvml: &Nvml, library: &Path, kernel: &Kernel) -> Result<Inventory, NvmlError> {
        let excluded = Vec::from_iter(self.entries.iter().filter_map(|entry| self.address(entry)));
        let inventory = Inventory::discover(nvml, library, kernel, &excluded)?;
        self.seen
            .extend(inventory.bus.iter().filter(|gpu| !gpu.is_reserved_for_vms()).map(|gpu| gpu.address));
        Ok(inventory)
    }

    pub fn strays(&self) -> Vec<&str> {
        let is_stray = |entry: &&str| self.address(entry).is_none_or(|address| !self.seen.contains(&address));
        self.entries.iter().map(String::as_str).filter(is_stray).collect()
    }

    fn covers(&self, address: PciAddress) -> bool {
        self.entries.iter().any(|entry| self.address(entry) == Some(address))
    }

    fn address(&self, entry: &str) -> Option<PciAddress> {
        entry.parse().ok().or(self.addresses.get(entry).copied())
    }
}
