//! The overrides that operators set through the Node's annotations and labels.

use std::collections::BTreeMap;

use kubelet_plugin::NodeMetadata;
use nvidia::Gpu;
use serde::{Deserialize, Serialize};

use crate::GpuId;

const MAINTENANCE: &str = "gpu.nvidia.com/maintenance";
pub const EXCLUDE: &str = "gpu.nvidia.com/exclude";
pub const REPAIRED: &str = "gpu.nvidia.com/repaired";
pub const RESET: &str = "gpu.nvidia.com/reset";
/// The GPU Operator's label for deploying the device plugin. It can also be set without the GPU Operator.
pub const DEVICE_PLUGIN: &str = "nvidia.com/gpu.deploy.device-plugin";

const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";
/// The upgrade states from the pods' deletion until the new driver starts. In earlier states, jobs may run for hours
/// and still need health monitoring.
const UPGRADING: [&str; 5] = [
    "pod-deletion-required",
    "drain-required",
    "node-maintenance-required",
    "post-maintenance-required",
    "pod-restart-required",
];
/// The label prefix and values with which the GPU Operator pauses its own clients, before it unloads the kernel module
/// or changes the MIG partitions.
const PAUSED: (&str, [&str; 2]) =
    ("nvidia.com/gpu.deploy.", ["paused-for-driver-upgrade", "paused-for-mig-change"]);

/// How many of an annotation's entries that match no GPU are reported.
pub const MAX_REPORTED_ENTRIES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeOverrides {
    /// Names the annotation or label that tells the plugin to stop using the NVIDIA driver.
    pub maintenance: Option<String>,
    /// The entries that name the excluded GPUs.
    pub excluded: Vec<String>,
    /// The entries that name the repaired GPUs. A suffix of `@` and any text makes an entry count as a new repair.
    pub repaired: Vec<String>,
    /// Whether the [`DEVICE_PLUGIN`] label says that no device plugin may run on this node.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bars_device_plugin: bool,
}

impl NodeOverrides {
    pub fn of(NodeMetadata { labels, annotations, .. }: &NodeMetadata) -> Self {
        let is_upgrade = |(key, value): &(&String, &String)| {
            *key == UPGRADE_STATE && UPGRADING.contains(&value.as_str())
                || key.starts_with(PAUSED.0) && PAUSED.1.iter().any(|pause| value.contains(pause))
        };
        let asked = annotations.get(MAINTENANCE).filter(|value| !value.trim().eq_ignore_ascii_case("false"));
        let by_label = || labels.iter().find(is_upgrade).map(|(key, _)| format!("the label {key}"));
        Self {
            maintenance: asked.map(|_| format!("the annotation {MAINTENANCE}")).or_else(by_label),
            excluded: entries(annotations, EXCLUDE),
            repaired: entries(annotations, REPAIRED),
            bars_device_plugin: labels
                .get(DEVICE_PLUGIN)
                .is_some_and(|value| value.eq_ignore_ascii_case("false")),
        }
    }

    /// The entries of the `repaired` annotation that name this GPU.
    pub fn repairs_of(&self, gpu: &Gpu) -> Vec<String> {
        self.repaired.iter().filter(|entry| names_gpu(entry, gpu)).cloned().collect()
    }
}

/// The entries of an annotation that holds a list. Kubernetes limits a Node's annotations to 256 KiB.
pub fn entries(annotations: &BTreeMap<String, String>, key: &str) -> Vec<String> {
    let words = annotations
        .get(key)
        .into_iter()
        .flat_map(|text| text.split(|c: char| ",;".contains(c) || c.is_whitespace()));
    words.filter(|entry| !entry.is_empty()).map(String::from).collect()
}

/// The GPU of an entry such as `gpu-0` or `gpu-0@1`.
pub fn id_in(entry: &str) -> Option<GpuId> {
    entry.split('@').next()?.parse().ok()
}

pub fn names_gpu(entry: &str, gpu: &Gpu) -> bool {
    id_in(entry).is_some_and(|id| id.is_of(gpu))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_the_stages_around_the_module_s_unloading_mean_maintenance() {
        for (key, value, expected) in [
            (UPGRADE_STATE, "upgrade-required", false),
            (UPGRADE_STATE, "drain-required", true),
            (UPGRADE_STATE, "validation-required", false),
            (UPGRADE_STATE, "upgrade-done", false),
            ("nvidia.com/gpu.deploy.dcgm", "paused-for-driver-upgrade", true),
            ("nvidia.com/gpu.deploy.device-plugin", "paused-for-mig-change", true),
            ("nvidia.com/gpu.deploy.dcgm", "true", false),
        ] {
            let node = NodeMetadata { labels: [(key.into(), value.into())].into(), ..Default::default() };
            assert_eq!(NodeOverrides::of(&node).maintenance.is_some(), expected, "{key}={value}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_list_may_be_separated_in_any_usual_way(
            entries in prop::collection::vec(("[A-Za-z0-9:.@é-]{1,12}", "[,; \r\n]{1,3}"), 0..6),
        ) {
            let text: String = entries.iter().map(|(entry, gap)| format!("{entry}{gap}")).collect();
            let node = NodeMetadata { annotations: [(EXCLUDE.into(), text)].into(), ..Default::default() };
            prop_assert!(NodeOverrides::of(&node).excluded.iter().eq(entries.iter().map(|(entry, _)| entry)));
        }
    }
}
