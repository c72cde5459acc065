//! The capability files in `/proc/driver/nvidia/capabilities`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::text_files::{field, numbered, read};
use crate::types::Capability;

/// Lower minors grant control or monitoring of every MIG device on the node, so no claim may get them.
const FIRST_INSTANCE_MINOR: u32 = 3;

/// The directory of capability files. It names each GPU by its device minor.
pub(crate) struct CapabilityFiles(PathBuf);

impl CapabilityFiles {
    pub(super) fn new(proc: &Path) -> Self {
        Self(proc.join("driver/nvidia/capabilities"))
    }

    /// The capabilities of each compute instance and of its GPU instance, or why a file is unusable.
    /// The key is the GPU instance ID and the compute instance ID.
    pub(crate) fn read(&self, gpu_minor: u32) -> BTreeMap<(u32, u32), Result<[Capability; 2], String>> {
        let capability = |instance, compute| {
            let path = self.path(gpu_minor, instance, compute);
            let parsed = read(&path).and_then(|text| parse(&text));
            parsed
                .ok_or_else(|| format!("{} has no usable DeviceFileMinor and DeviceFileMode", path.display()))
        };
        let both =
            |instance, compute| Ok([capability(instance, None)?, capability(instance, Some(compute))?]);
        let instances = self.instances(gpu_minor).into_iter();
        instances
            .flat_map(|(id, computes)| {
                computes.into_iter().map(move |compute| ((id, compute), both(id, compute)))
            })
            .collect()
    }

    pub(super) fn imex_management(&self) -> Option<Capability> {
        parse(&read(&self.0.join("fabric-imex-mgmt"))?)
    }

    /// The file of a GPU instance, or of one of its compute instances.
    pub(crate) fn path(&self, gpu_minor: u32, instance: u32, compute: Option<u32>) -> PathBuf {
        let below = compute.map(|id| format!("ci{id}/")).unwrap_or_default();
        self.0.join(format!("gpu{gpu_minor}/mig/gi{instance}/{below}access"))
    }

    /// The files of all instances on all GPUs.
    pub(super) fn all_paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (gpu_minor, instances) in self.all_instances() {
            for (instance, computes) in instances {
                paths.push(self.path(gpu_minor, instance, None));
                paths.extend(computes.into_iter().map(|id| self.path(gpu_minor, instance, Some(id))));
            }
        }
        paths
    }

    /// The instances of each GPU, by its device minor.
    pub(super) fn all_instances(&self) -> Vec<(u32, InstanceIds)> {
        numbered(&self.0, "gpu").into_iter().map(|minor| (minor, self.instances(minor))).collect()
    }

    fn instances(&self, gpu_minor: u32) -> InstanceIds {
        let mig = self.0.join(format!("gpu{gpu_minor}/mig"));
        numbered(&mig, "gi")
            .into_iter()
            .map(|id| (id, numbered(&mig.join(format!("gi{id}")), "ci")))
            .collect()
    }
}

/// The ID of each GPU instance, with the IDs of its compute instances.
type InstanceIds = Vec<(u32, Vec<u32>)>;

fn parse(text: &str) -> Option<Capability> {
    let number = |key| field(text, key)?.parse().ok();
    let minor = number("DeviceFileMinor").filter(|minor| (FIRST_INSTANCE_MINOR..1 << 20).contains(minor))?;
    Some(Capability { minor, mode: number("DeviceFileMode").filter(|mode| *mode <= 0o777)? })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_a_capability_of_a_mig_instance_is_accepted(minor in "-?[0-9x]{0,8}", mode in "[0-9]{0,4}") {
            if let Some(found) = parse(&format!("DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\n")) {
                prop_assert_eq!((Ok(found.minor), Ok(found.mode)), (minor.parse(), mode.parse()));
                prop_assert!(found.minor > 2 && found.mode <= 0o777);
            }
        }

    }
}
