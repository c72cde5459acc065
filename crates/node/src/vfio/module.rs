//! Chooses and loads a GPU's VFIO driver. Some GPUs need a variant of `vfio-pci`, such as Grace Hopper's.

use std::path::Path;

use driver_volume::Root;
use nvidia::PciAddress;

use crate::host::Host;
use crate::in_root;

const GENERIC: &str = "vfio_pci";
const MAX_ALIASES_BYTES: u64 = 16 << 20;

/// Returns the driver's name in sysfs.
pub fn load(host: &Host, address: PciAddress) -> Result<String, String> {
    let (kernel, root) = (host.kernel(), host.through_host_root("/".as_ref()));
    let path = format!("/lib/modules/{}/modules.alias", rustix::system::uname().release().to_string_lossy());
    let aliases = Root::open(&root).and_then(|root| root.read(path, MAX_ALIASES_BYTES)).unwrap_or_default();
    let (aliases, device) = (String::from_utf8_lossy(&aliases), kernel.modalias(address).unwrap_or_default());
    let module = best_module(&aliases, &device).unwrap_or(GENERIC);
    if kernel.registered_pci_driver(module).is_none() {
        in_root::run(&root, Path::new("modprobe"), &["--", module])
            .map_err(|cause| format!("the module {module} is not loaded, and {cause}. Load it at boot"))?;
    }
    kernel.registered_pci_driver(module).ok_or(format!("the module {module} has registered no PCI driver"))
}

/// The module whose `vfio_pci:` alias matches the device with the fewest wildcards.
fn best_module<'a>(aliases: &'a str, device: &str) -> Option<&'a str> {
    let device = device.strip_prefix("pci:")?;
    let candidates = aliases.lines().filter_map(|line| line.strip_prefix("alias vfio_pci:")?.split_once(' '));
    let matching = candidates.filter(|(pattern, _)| matches(pattern, device));
    matching.min_by_key(|(pattern, _)| pattern.matches('*').count()).map(|(_, module)| module.trim())
}

/// Each wildcard stands for one field's digits, which are in upper case, while the fields' names are in lower case.
fn matches(pattern: &str, device: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit() || c.is_ascii_uppercase();
    let rest = pattern.chars().try_fold(device, |rest, c| match c {
        '*' => Some(rest.trim_start_matches(is_digit)),
        c => rest.strip_prefix(c),
    });
    rest == Some("")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_variant_wins_only_for_its_own_device(id in 0x2340..0x2345u32, noise in "[^\n]{0,40}") {
            let aliases = format!(
                "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\n#{noise}\nalias pci:v000010DEd*sv*sd*bc03sc02i00* nvidia\n\
                 alias vfio_pci:v000010DEd00002342sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci\n"
            );
            let device = format!("pci:v000010DEd{id:08X}sv000010DEsd000016EBbc03sc02i00");
            let expected = if id == 0x2342 { "nvgrace_gpu_vfio_pci" } else { "vfio_pci" };
            prop_assert_eq!(super::best_module(&aliases, &device), Some(expected));
        }
    }
}
