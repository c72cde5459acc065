//! What is stored about a GPU that has been bound to VFIO for a claim.

use std::collections::BTreeMap;

use nvidia::PciAddress;
use serde::{Deserialize, Serialize};

use crate::repair::Restore;

/// How to give a GPU back. It is written before the first unbind, and removed once the GPU has passed its checks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Binding {
    /// The claim's UID. It is empty if the file was damaged.
    pub claim: String,
    /// No binding survives a reboot.
    pub boot_id: String,
    /// Empty if the drivers are unknown, as when the file was damaged.
    pub functions: Vec<Function>,
    /// Set if NVIDIA's driver had the GPU.
    pub gpu: Option<FormerGpu>,
    /// Whether the functions have their drivers back, so that only the checks remain.
    pub is_undone: bool,
}

/// One PCI function as the administrator had it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Function {
    pub address: PciAddress,
    pub driver: Option<String>,
    pub driver_override: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FormerGpu {
    pub uuid: String,
    pub minor: u32,
    pub restore: Restore,
}

impl Binding {
    /// The `N` of the `/dev/nvidiaN` that the GPU had.
    pub fn minor(&self) -> Option<u32> {
        self.gpu.as_ref().map(|gpu| gpu.minor)
    }

    pub fn may_be_of(&self, claim: &str) -> bool {
        self.claim == claim || self.claim.is_empty()
    }
}

/// What NVML last reported at each PCI address. NVML can't see a GPU while VFIO has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownGpus {
    pub gpus: BTreeMap<PciAddress, KnownGpu>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KnownGpu {
    pub uuid: String,
    pub module_id: Option<u32>,
}

impl KnownGpus {
    pub fn learn(&mut self, gpus: &[nvidia::Gpu]) {
        for (address, gpu) in gpus.iter().filter_map(|gpu| Some((gpu.pci_address?, gpu))) {
            // A failed query must not erase the module ID.
            let earlier = self.gpus.get(&address).filter(|known| known.uuid == gpu.uuid);
            let module_id = gpu.module_id.or(earlier.and_then(|known| known.module_id));
            self.gpus.retain(|_, known| known.uuid != gpu.uuid);
            self.gpus.insert(address, KnownGpu { uuid: gpu.uuid.clone(), module_id });
        }
    }
}
