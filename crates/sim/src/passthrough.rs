//! A node's IOMMU and its Fabric Manager.

use std::fs;

use crate::model::fabric_manager::{FabricManager, Service};
use crate::model::pci::Iommu;
use crate::model::state::JOURNAL;
use crate::{Error, Node, install};

/// The library that a program must preload to bind and unbind a simulated GPU, below the node's root.
pub const SYSFS_LIBRARY: &str = "usr/lib/libgpu-sim-sysfs.so";

impl Node {
    /// Turns the IOMMU on or off.
    pub fn set_iommu(&self, iommu: Iommu) -> Result<(), Error> {
        self.io(install::sysfs_library(self.root()))?;
        self.update(|state| state.iommu = iommu)
    }

    /// Has VFIO take a GPU now and at each boot, as the module's option `ids` does.
    pub fn reserve_for_vms(&self, gpu: usize) -> Result<(), Error> {
        self.update_gpu(gpu, |gpu| {
            gpu.forget_the_driver();
            gpu.pci.boots_on_vfio = true;
            gpu.pci.boot();
        })
    }

    /// Gives the node NVSwitches, and starts or stops their Fabric Manager. A start takes every partition down, unless
    /// it is `Resuming`.
    pub fn set_fabric_manager(&self, service: Service) -> Result<(), Error> {
        self.io(install::fabric_manager(self.root(), &self.state()?, service != Service::Unpartitioned))?;
        self.update(|state| {
            let earlier = state
                .fabric_manager
                .take()
                .filter(|_| [Service::Stopped, Service::Resuming].contains(&service));
            state.fabric_manager =
                Some(FabricManager { service, active: earlier.map(|own| own.active).unwrap_or_default() });
        })
    }

    /// The writes to sysfs and the changes of fabric partitions since the last call, in their order.
    pub fn take_journal(&self) -> Vec<String> {
        let path = self.root().join(JOURNAL);
        let lines = fs::read_to_string(&path).unwrap_or_default().lines().map(String::from).collect();
        let _ = fs::remove_file(path);
        lines
    }
}
