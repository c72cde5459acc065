//! A GPU's PCI functions, their drivers and their IOMMU group.

use std::str::FromStr;

use super::state::State;

/// NVIDIA's driver.
pub const NVIDIA: &str = "nvidia";
/// VFIO's driver.
pub const VFIO: &str = "vfio-pci";
/// The driver of a graphics card's audio function.
pub const AUDIO: &str = "snd_hda_intel";

/// What the kernel offers for passthrough.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Iommu {
    /// The node has no IOMMU.
    #[default]
    Off,
    /// VFIO has only its groups.
    Legacy,
    /// VFIO has its groups and iommufd.
    Iommufd,
}

impl Iommu {
    pub(super) fn name(self) -> &'static str {
        ["off", "legacy", "iommufd"][self as usize]
    }
}

impl FromStr for Iommu {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::Off, Self::Legacy, Self::Iommufd];
        all.into_iter().find(|iommu| iommu.name() == text).ok_or("expected off, legacy or iommufd")
    }
}

/// One card on the bus.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pci {
    /// The GPU, and then the audio controller if the card has one.
    pub functions: Vec<Function>,
    /// Its IOMMU group, if it does not have one of its own.
    pub group: Option<u32>,
    /// How many SR-IOV virtual functions are enabled.
    pub virtual_functions: u32,
    /// Whether a virtual machine has it open, which makes an unbind from VFIO wait.
    pub has_vm: bool,
    /// Whether each boot binds it to VFIO.
    pub boots_on_vfio: bool,
}

/// One function of a card.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Function {
    /// NVIDIA's driver counts only while it is loaded.
    pub driver: Option<String>,
    /// The only driver that may take it.
    pub driver_override: Option<String>,
}

impl Default for Pci {
    fn default() -> Self {
        let functions = vec![Function::bound_to(NVIDIA)];
        Self { functions, group: None, virtual_functions: 0, has_vm: false, boots_on_vfio: false }
    }
}

impl Function {
    /// A function on this driver.
    pub fn bound_to(driver: &str) -> Self {
        Self { driver: Some(driver.into()), driver_override: None }
    }
}

impl Pci {
    /// Binds each function as a boot does.
    pub fn boot(&mut self) {
        self.has_vm = false;
        for (function, usual) in self.functions.iter_mut().zip([NVIDIA, AUDIO]) {
            *function = Function::bound_to(if self.boots_on_vfio { VFIO } else { usual });
        }
    }
}

impl State {
    /// The driver that sysfs shows for a function of a GPU.
    pub fn driver_of(&self, gpu: usize, function: usize) -> Option<&str> {
        let driver = self.gpus[gpu].pci.functions[function].driver.as_deref();
        driver.filter(|driver| *driver != NVIDIA || self.loaded.is_some() && !self.gpus[gpu].unlisted)
    }

    /// The GPU and the function at a PCI address.
    pub fn function_at(&self, address: &str) -> Option<(usize, usize)> {
        let mut functions = self.gpus.iter().enumerate().flat_map(|(index, gpu)| {
            (0..gpu.pci.functions.len()).map(move |function| (index, function, gpu.address_of(function)))
        });
        functions.find(|(.., own)| own == address).map(|(index, function, _)| (index, function))
    }

    /// Takes a function from its driver. NVIDIA's driver forgets the GPU's settings and partitions.
    pub fn unbind(&mut self, gpu: usize, function: usize) {
        if self.gpus[gpu].pci.functions[function].driver.take().as_deref() == Some(NVIDIA) {
            self.gpus[gpu].forget_the_driver();
        }
    }

    /// Gives a function to a driver, and returns whether the driver took it.
    pub fn bind(&mut self, gpu: usize, function: usize, driver: &str) -> bool {
        let usual = [NVIDIA, AUDIO][function];
        let only = self.gpus[gpu].pci.functions[function].driver_override.as_deref();
        let is_there = driver != NVIDIA || self.loaded.is_some() && !self.gpus[gpu].lost;
        if self.driver_of(gpu, function).is_some() || only.unwrap_or(usual) != driver || !is_there {
            return false;
        }
        if driver == NVIDIA {
            // The real driver gives out the lowest free minor, whichever the GPU had before.
            let is_free =
                |minor: &u32| self.gpus.iter().all(|other| !other.is_listed() || other.minor != *minor);
            self.gpus[gpu].minor = (0..).find(is_free).unwrap_or_default();
        }
        self.gpus[gpu].pci.functions[function].driver = Some(driver.into());
        true
    }
}
