//! Spec versions, and the lowest one that a spec may declare.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{ContainerEdits, Spec};

/// A released version of the specification, in order of age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[expect(missing_docs, reason = "the names are the versions")]
pub enum Version {
    V0_1_0,
    V0_2_0,
    V0_3_0,
    V0_4_0,
    V0_5_0,
    V0_6_0,
    V0_7_0,
    V0_8_0,
    V1_0_0,
    V1_1_0,
}

const NAMES: [(Version, &str); 10] = [
    (Version::V0_1_0, "0.1.0"),
    (Version::V0_2_0, "0.2.0"),
    (Version::V0_3_0, "0.3.0"),
    (Version::V0_4_0, "0.4.0"),
    (Version::V0_5_0, "0.5.0"),
    (Version::V0_6_0, "0.6.0"),
    (Version::V0_7_0, "0.7.0"),
    (Version::V0_8_0, "0.8.0"),
    (Version::V1_0_0, "1.0.0"),
    (Version::V1_1_0, "1.1.0"),
];

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let bare = text.strip_prefix('v').unwrap_or(&text);
        let known = NAMES.iter().find(|(_, name)| *name == bare);
        known
            .map(|(version, _)| *version)
            .ok_or_else(|| format!("unknown cdiVersion {text:?}; the newest known is {}", Version::V1_1_0))
    }
}

impl Spec {
    /// The lowest version that has every feature this spec uses.
    pub fn minimum_version(&self) -> Version {
        let dotted_class = self.kind.split_once('/').is_some_and(|(_, class)| class.contains('.'));
        let annotated =
            !self.annotations.is_empty() || self.devices.iter().any(|d| !d.annotations.is_empty());
        let for_names = if dotted_class || annotated {
            Version::V0_6_0
        } else if self.devices.iter().any(|d| d.name.starts_with(|c: char| c.is_ascii_digit())) {
            Version::V0_5_0
        } else {
            Version::V0_3_0
        };
        self.all_edits().map(minimum_for_edits).fold(for_names, Version::max)
    }
}

fn minimum_for_edits(edits: &ContainerEdits) -> Version {
    let newer_rdt =
        edits.intel_rdt.as_ref().is_some_and(|rdt| rdt.schemata.is_some() || rdt.enable_monitoring);
    let mut host_paths = edits.device_nodes.iter().filter_map(|node| node.host_path.as_ref());
    if newer_rdt || !edits.net_devices.is_empty() {
        Version::V1_1_0
    } else if edits.intel_rdt.is_some() || !edits.additional_gids.is_empty() {
        Version::V0_7_0
    } else if host_paths.any(|path| !path.as_os_str().is_empty()) {
        Version::V0_5_0
    } else if edits.mounts.iter().any(|mount| !mount.mount_type.is_empty()) {
        Version::V0_4_0
    } else {
        Version::V0_3_0
    }
}
