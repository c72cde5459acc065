//! GPU discovery that skips the excluded GPUs, and avoids opening them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nvidia::{Inventory, Kernel, Nvml, NvmlError, PciAddress};

#[derive(Default)]
pub struct Exclusions {
    /// The excluded GPUs, as UUIDs or PCI addresses.
    pub entries: Vec<String>,
    /// The GPUs that claims have taken for VFIO.
    pub passed_through: Vec<PciAddress>,
    /// Every address at which a GPU has been seen, so an entry still matches once its GPU is bound to another driver.
    seen: BTreeSet<PciAddress>,
    /// A cache of PCI addresses by UUID. `/proc` has them too, but reading them there wakes the GPU.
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

        // If `/proc` did not know an excluded UUID, the first pass had to open that GPU. Discover again without it.
        match narrowed(self, &all).filter(|_| found.clone().any(|(_, address)| self.covers(address))) {
            Some(second) => self.inventory(&second, library, kernel).map(|inventory| (second, inventory)),
            None => Ok((first, inventory)),
        }
    }

    fn inventory(&mut self, nvml: &Nvml, library: &Path, kernel: &Kernel) -> Result<Inventory, NvmlError> {
        let mut excluded = self.addresses();
        excluded.extend(&self.passed_through);
        let inventory = Inventory::discover(nvml, library, kernel, &excluded)?;
        self.seen.extend(inventory.bus.iter().map(|gpu| gpu.address));
        Ok(inventory)
    }

    /// The addresses of the excluded GPUs, as far as they are known.
    pub fn addresses(&self) -> Vec<PciAddress> {
        self.entries.iter().filter_map(|entry| self.address(entry)).collect()
    }

    pub fn unmatched(&self) -> Vec<&str> {
        let is_unmatched =
            |entry: &&str| self.address(entry).is_none_or(|address| !self.seen.contains(&address));
        self.entries.iter().map(String::as_str).filter(is_unmatched).collect()
    }

    fn covers(&self, address: PciAddress) -> bool {
        self.passed_through.contains(&address)
            || self.entries.iter().any(|entry| self.address(entry) == Some(address))
    }

    fn address(&self, entry: &str) -> Option<PciAddress> {
        entry.parse().ok().or(self.addresses.get(entry).copied())
    }
}
