//! What operators ask of the plugin through its Node's annotations and labels.

use kubelet_plugin::NodeMetadata;
use serde::{Deserialize, Serialize};

const MAINTENANCE: &str = "gpu.nvidia.com/maintenance";
pub const EXCLUDE: &str = "gpu.nvidia.com/exclude";
pub const REPAIRED: &str = "gpu.nvidia.com/repaired";
/// The GPU Operator's label, which operators may set without it too.
pub const DEVICE_PLUGIN: &str = "nvidia.com/gpu.deploy.device-plugin";

const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";
/// From the pods' deletion to the new driver's start. Before that, jobs run on for hours and need the watch.
const UPGRADING: [&str; 5] = [
    "pod-deletion-required",
    "drain-required",
    "node-maintenance-required",
    "post-maintenance-required",
    "pod-restart-required",
];
/// The GPU Operator marks its own clients so, before it unloads the module or changes the partitions.
const PAUSED: (&str, [&str; 2]) =
    ("nvidia.com/gpu.deploy.", ["paused-for-driver-upgrade", "paused-for-mig-change"]);

/// Of each list. A node has at most 32 GPUs.
const MAX_ENTRIES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeOverrides {
    /// The annotation or label that has the plugin let go of the driver.
    pub maintenance: Option<String>,
    /// UUIDs and PCI addresses.
    pub excluded: Vec<String>,
    /// Names and UUIDs, each perhaps with an `@` and any text that makes the entry a new one.
    pub repaired: Vec<String>,
    /// Whether a label says that no device plugin is to run here.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bars_device_plugin: bool,
}

impl NodeOverrides {
    pub fn of(NodeMetadata { labels, annotations, .. }: &NodeMetadata) -> Self {
        let list = |key| {
            let entries = annotations
                .get(key)
                .into_iter()
                .flat_map(|text: &String| text.split([',', ';', ' ', '\t', '\r', '\n']));
            entries.filter(|entry| !entry.is_empty()).take(MAX_ENTRIES).map(String::from).collect()
        };
        let is_upgrade = |(key, value): &(&String, &String)| {
            *key == UPGRADE_STATE && UPGRADING.contains(&value.as_str())
                || key.starts_with(PAUSED.0) && PAUSED.1.iter().any(|pause| value.contains(pause))
        };
        let asked = annotations.get(MAINTENANCE).filter(|value| !value.trim().eq_ignore_ascii_case("false"));
        let by_label = || labels.iter().find(is_upgrade).map(|(key, _)| format!("the label {key}"));
        Self {
            maintenance: asked.map(|_| format!("the annotation {MAINTENANCE}")).or_else(by_label),
            excluded: list(EXCLUDE),
            repaired: list(REPAIRED),
            bars_device_plugin: labels
                .get(DEVICE_PLUGIN)
                .is_some_and(|value| value.eq_ignore_ascii_case("false")),
        }
    }

    /// The entries that call this GPU repaired.
    pub fn repairs_of(&self, name: &str, uuid: &str) -> Vec<String> {
        let names_it =
            |entry: &&String| entry.split('@').next().is_some_and(|gpu| gpu == name || gpu == uuid);
        self.repaired.iter().filter(names_it).cloned().collect()
    }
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
