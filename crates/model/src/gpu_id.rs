//! The ways in which an operator names a GPU, in any annotation, flag or Helm value.

use std::fmt;
use std::str::FromStr;

use nvidia::{Gpu, PciAddress};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuId {
    /// The `N` of the name `gpu-N`.
    Minor(u32),
    /// Spelt as NVML does.
    Uuid(String),
    Address(PciAddress),
}

impl GpuId {
    /// Each ID of a GPU, with the most lasting first.
    pub fn all_of(gpu: &Gpu) -> impl Iterator<Item = Self> + Clone + use<> {
        let uuid = gpu.uuid.parse().ok();
        [uuid, gpu.pci_address.map(Self::Address), Some(Self::Minor(gpu.minor))].into_iter().flatten()
    }

    pub fn is_of(&self, gpu: &Gpu) -> bool {
        Self::all_of(gpu).any(|own| own == *self)
    }
}

impl FromStr for GpuId {
    type Err = String;

    /// Takes any letter case, and an address without its domain, as `lspci` prints it.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let is_uuid = |rest: &str| {
            (1..=64).contains(&rest.len())
                && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let id = match lower.strip_prefix("gpu-") {
            Some(rest) if let Ok(minor) = rest.parse() => Some(Self::Minor(minor)),
            Some(rest) => is_uuid(rest).then(|| Self::Uuid(format!("GPU-{rest}"))),
            None => lower.parse().or_else(|_| format!("0:{lower}").parse()).ok().map(Self::Address),
        };
        id.ok_or_else(|| format!("{:.80?} is not a GPU's name, UUID or PCI address", text.trim()))
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Minor(minor) => write!(f, "gpu-{minor}"),
            Self::Uuid(uuid) => f.write_str(uuid),
            Self::Address(address) => address.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_form_has_one_spelling() {
        for (text, expected) in [
            (" GPU-7 ", "gpu-7"),
            ("gpu-AB-12", "GPU-ab-12"),
            ("1A:00.0", "0000:1a:00.0"),
            ("00000000:1A:00.0", "0000:1a:00.0"),
        ] {
            assert_eq!(text.parse::<GpuId>().unwrap().to_string(), expected);
        }
        assert!(["7", "gpu-", "gpu-a b", "MIG-a"].iter().all(|text| text.parse::<GpuId>().is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_letter_case_never_matters(text in "(gpu-)?[0-9a-fé:.-]{0,13}") {
            prop_assert_eq!(text.parse::<GpuId>().ok(), text.to_ascii_uppercase().parse().ok());
        }
    }
}
