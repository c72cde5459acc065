//! Scans the PCI bus, and adds what NVML has told about each GPU and what claims hold.

use model::devices::{Bus, BusGpu, vfio_name, vfio_uuid};
use model::vfio::KnownGpus;
use nvidia::{Gpu, PciAddress, PciDetails};
use store::Store;

use super::module;
use crate::host::Host;

/// The feature gates that need a scan of the bus.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    pub passthrough: bool,
    pub fabric_partitions: bool,
}

pub struct BusScanner {
    pub host: Host,
    pub store: Store,
    pub features: Features,
}

impl BusScanner {
    /// The GPUs that NVML must not open.
    pub fn passed_through(&self) -> Result<Vec<PciAddress>, store::Error> {
        let bindings = self.store.vfio_bindings.all(|| self.boot_id())?;
        Ok(bindings
            .into_iter()
            .filter(|(_, binding)| !binding.is_undone)
            .map(|(address, _)| address)
            .collect())
    }

    /// `gpus` is what NVML shows now, and `excluded` has the operator's entries and the addresses that they stand for.
    /// The result lacks what claims hold.
    pub fn scan(&self, gpus: &[Gpu], excluded: (&[String], &[PciAddress])) -> Result<Bus, store::Error> {
        let (kernel, features, store) = (self.host.kernel(), self.features, &self.store);
        // With the gates off, the claims that exist must still end well.
        if features == Features::default()
            && !store.takeover.go_checkpoint().exists()
            && store.vfio_bindings.all(|| self.boot_id())?.is_empty()
        {
            return Ok(Bus::default());
        }
        let known = self.known_gpus(gpus);
        let fabric = (features.fabric_partitions && kernel.has_managed_fabric())
            .then(|| store.fabric_partitions.read().ok().flatten().unwrap_or_default());
        let describe = |(position, pci): (usize, PciDetails)| {
            let own = known.gpus.get(&pci.address);
            let told = fabric.as_ref().and_then(|fabric| fabric.module_ids.get(&pci.address).copied());
            BusGpu {
                name: vfio_name(position),
                uuid: own.map_or_else(|| vfio_uuid(pci.address), |known| known.uuid.clone()),
                module_id: own.and_then(|known| known.module_id).or(told),
                obstacle: pci.usable_group().err(),
                pci,
                is_passed_through: false,
                is_withheld: false,
            }
        };
        let mut all = Vec::from_iter(kernel.pci_gpus().into_iter().enumerate().map(describe));
        all.retain(|gpu| {
            !excluded.1.contains(&gpu.pci.address)
                && !excluded.0.iter().any(|entry| entry.eq_ignore_ascii_case(&gpu.uuid))
        });
        for gpu in all.iter_mut().filter(|gpu| features.passthrough && gpu.obstacle.is_none()) {
            gpu.obstacle = module::load(&self.host, gpu.pci.address).err();
        }
        Ok(Bus {
            gpus: all,
            offers_vfio: features.passthrough,
            has_iommufd: kernel.iommufd_node().is_some(),
            fabric,
        })
    }

    pub fn add_holdings(&self, bus: &mut Bus) -> Result<(), store::Error> {
        let store = &self.store;
        for gpu in &mut bus.gpus {
            let binding = store.vfio_bindings.get(gpu.pci.address, &self.boot_id())?;
            // A claim may know the GPU under another UUID.
            let of_binding =
                binding.iter().filter_map(|binding| store.claims.read(&binding.claim).transpose());
            let by_address = store.claims.read_holders(&vfio_uuid(gpu.pci.address))?;
            for record in store.claims.read_holders(&gpu.uuid)?.chain(by_address).chain(of_binding) {
                let Ok(record) = record else {
                    gpu.is_withheld = true;
                    continue;
                };
                let own = record.devices.iter().find(|device| {
                    device
                        .kind
                        .vfio()
                        .is_some_and(|vfio| device.uuid == gpu.uuid || vfio.address == gpu.pci.address)
                });
                gpu.is_passed_through |= own.is_some();
                // Under another name, the scheduler would take the device for free.
                gpu.is_withheld |= record.withheld
                    || own.is_some_and(|device| {
                        device.name != gpu.name || store.pending_releases.contains(&record.uid)
                    });
            }
            gpu.is_withheld |= binding.is_some() && !gpu.is_passed_through;
        }
        Ok(())
    }

    /// Whether sysfs still shows the GPUs as this scan did. Only passthrough needs to know.
    pub fn is_fresh(&self, bus: &Bus) -> bool {
        let kernel = self.host.kernel();
        !self.features.passthrough
            || bus.gpus.iter().all(|gpu| kernel.pci_details(gpu.pci.address).as_ref() == Some(&gpu.pci))
    }

    fn known_gpus(&self, gpus: &[Gpu]) -> KnownGpus {
        let (_lock, file) = (self.store.locks.known_gpus(), &self.store.known_gpus);
        let stored = file.read().ok().flatten().unwrap_or_default();
        let mut known = stored.clone();
        known.learn(gpus);
        if known != stored
            && self.features != Features::default()
            && let Err(cause) = file.write(&known)
        {
            tracing::warn!("a GPU on VFIO will lack its module ID: {cause}");
        }
        known
    }

    fn boot_id(&self) -> String {
        self.host.kernel().boot_id().unwrap_or_default()
    }
}
