//! GPU discovery that skips the excluded GPUs, and avoids opening them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use model::GpuId;
use model::overrides::id_in;
use nvidia::{Inventory, Kernel, Nvml, NvmlError, PciAddress};

use crate::host::Host;

#[derive(Default)]
pub struct Exclusions {
    /// The entries of the annotation.
    pub entries: Vec<String>,
    /// The GPUs that claims have taken for VFIO.
    pub passed_through: Vec<PciAddress>,
    /// If set, the node has only the GPUs whose device nodes are in this directory.
    dev: Option<PathBuf>,
    /// The GPUs that have no device node there.
    foreign: Vec<PciAddress>,
    /// Every address at which a GPU has been seen, so an entry still matches once its GPU is bound to another driver.
    seen: BTreeSet<PciAddress>,
    /// A cache of PCI addresses by UUID and minor. `/proc` has them too, but reading them there wakes the GPU.
    addresses: BTreeMap<GpuId, PciAddress>,
    /// Minors last only as long as this load of the driver.
    driver_load: String,
}

impl Exclusions {
    pub fn on(host: &Host) -> Self {
        Self { dev: host.only_gpus_with_nodes.then(|| host.dev_directory().0), ..Self::default() }
    }

    /// The inventory of the GPUs that are not excluded, and an `Nvml` that opens only those.
    pub fn discover(
        &mut self,
        nvml: &Nvml,
        library: &Path,
        kernel: &Kernel,
    ) -> Result<(Nvml, Inventory), NvmlError> {
        let all = kernel.bound_addresses();
        self.look_up(kernel);
        let narrowed = |exclusions: &Self, all: &[PciAddress]| {
            let others: Vec<_> = all.iter().copied().filter(|address| !exclusions.covers(*address)).collect();
            (others.len() < all.len()).then(|| nvml.only_for(others))
        };
        let first = narrowed(self, &all).unwrap_or(nvml.clone());
        let inventory = self.inventory(&first, library, kernel)?;
        let found = inventory
            .gpus
            .iter()
            .flat_map(|gpu| GpuId::all_of(gpu).filter_map(|id| Some((id, gpu.pci_address?))));
        self.addresses.extend(found.clone());
        let addresses = BTreeSet::from_iter(found.clone().map(|(_, address)| address).chain(all));
        let all = Vec::from_iter(addresses);
        self.seen.extend(&all);

        // If `/proc` did not know an excluded UUID, the first pass had to open that GPU. Discover again without it.
        match narrowed(self, &all).filter(|_| found.clone().any(|(_, address)| self.covers(address))) {
            Some(second) => self.inventory(&second, library, kernel).map(|inventory| (second, inventory)),
            None => Ok((first, inventory)),
        }
    }

    /// Asks `/proc` for what the entries need and the cache lacks.
    fn look_up(&mut self, kernel: &Kernel) {
        if std::mem::replace(&mut self.driver_load, kernel.driver_load()) != self.driver_load {
            self.addresses.retain(|id, _| !matches!(id, GpuId::Minor(_)));
        }
        let is_unknown = |entry: &String| id_in(entry).is_some() && self.address(entry).is_none();
        if self.dev.is_none() && !self.entries.iter().any(is_unknown) {
            return;
        }
        self.foreign.clear();
        for gpu in kernel.bound_gpus() {
            let ids = [gpu.uuid.and_then(|uuid| uuid.parse().ok()), gpu.minor.map(GpuId::Minor)];
            self.addresses.extend(ids.into_iter().flatten().map(|id| (id, gpu.address)));
            let has_node =
                |dev: &PathBuf| gpu.minor.is_some_and(|minor| dev.join(format!("nvidia{minor}")).exists());
            self.foreign.extend(self.dev.as_ref().filter(|dev| !has_node(dev)).map(|_| gpu.address));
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
        self.entries
            .iter()
            .filter_map(|entry| self.address(entry))
            .chain(self.foreign.iter().copied())
            .collect()
    }

    /// The GPUs on the bus that belong to other nodes of the same machine.
    pub fn foreign(&self) -> &[PciAddress] {
        &self.foreign
    }

    pub fn unmatched(&self) -> Vec<&str> {
        let is_unmatched =
            |entry: &&str| self.address(entry).is_none_or(|address| !self.seen.contains(&address));
        self.entries.iter().map(String::as_str).filter(is_unmatched).collect()
    }

    fn covers(&self, address: PciAddress) -> bool {
        self.passed_through.contains(&address)
            || self.foreign.contains(&address)
            || self.entries.iter().any(|entry| self.address(entry) == Some(address))
    }

    fn address(&self, entry: &str) -> Option<PciAddress> {
        match id_in(entry)? {
            GpuId::Address(address) => Some(address),
            id => self.addresses.get(&id).copied(),
        }
    }
}
