//! PCI addresses, and GPUs as the PCI bus shows them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a device sits on the PCI bus. Prints as sysfs names it: `0000:1a:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

impl PciAddress {
    /// A unique, non-negative number for the address, used as an offset in lock files.
    pub(crate) fn to_number(self) -> i64 {
        i64::from(self.domain) << 16 | i64::from(self.bus << 8 | self.device << 3 | self.function)
    }

    /// Whether both are functions of one device, such as a GPU and its audio controller.
    pub(crate) fn is_same_device(self, other: Self) -> bool {
        Self { function: other.function, ..self } == other
    }
}

impl TryFrom<String> for PciAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
    }
}

impl FromStr for PciAddress {
    type Err = String;

    /// Also takes NVML's spelling: upper case, with an eight-digit domain.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = |digits: &str, limit: u32| {
            let plain = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|number| plain && *number <= limit)
        };
        let parse = || {
            let (rest, function) = text.split_once('.')?;
            let [domain, bus, device] = rest.split(':').collect::<Vec<_>>()[..] else { return None };
            Some(Self {
                domain: number(domain, u32::MAX)?,
                bus: number(bus, 0xff)?,
                device: number(device, 0x1f)?,
                function: number(function, 7)?,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not a PCI address such as 0000:1a:00.0"))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// An NVIDIA GPU on the PCI bus, whether or not NVML can see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciGpu {
    /// The GPU's PCI address.
    pub address: PciAddress,
    /// The kernel driver that the GPU is bound to, if any.
    pub driver: Option<PciDriver>,
}

impl PciGpu {
    /// Whether the GPU is bound to VFIO or `pci-stub`. NVML is not expected to see such a GPU.
    pub fn is_reserved_for_vms(&self) -> bool {
        self.driver.as_ref().is_some_and(PciDriver::reserves_for_vms)
    }
}

/// The kernel driver of a PCI device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PciDriver {
    /// NVIDIA's driver, `nvidia`.
    Nvidia,
    /// `vfio-pci`, or a variant such as `nvgrace_gpu_vfio_pci`, by name.
    Vfio(String),
    /// Any other driver, such as `nouveau` or `pci-stub`, by name.
    Other(String),
}

impl PciDriver {
    /// The name of its directory in `/sys/bus/pci/drivers`.
    pub fn name(&self) -> &str {
        match self {
            Self::Nvidia => "nvidia",
            Self::Vfio(name) | Self::Other(name) => name,
        }
    }

    /// Whether it is a VFIO driver or `pci-stub`.
    pub fn reserves_for_vms(&self) -> bool {
        matches!(self, Self::Vfio(_)) || self.name() == "pci-stub"
    }

    pub(crate) fn named(name: &str) -> Self {
        match name {
            "nvidia" => Self::Nvidia,
            _ if name.replace('_', "-").ends_with("vfio-pci") => Self::Vfio(name.into()),
            _ => Self::Other(name.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn nvml_spells_the_same_pci_address(domain in 0..0x2_0000u32, bus: u8, device in 0..32u8, noise in ".{1,12}") {
            let address: PciAddress = format!("{domain:08X}:{bus:02X}:{device:02X}.0").parse().unwrap();
            prop_assert_eq!(address.to_string(), format!("{domain:04x}:{bus:02x}:{device:02x}.0"));
            let followed = format!("{address}.{noise}");
            prop_assert!(followed.parse::<PciAddress>().is_err());
        }
    }
}
