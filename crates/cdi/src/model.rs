//! The spec's fields. Readers reject keys that they don't know, so empty fields are never written.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Version;

/// One spec file: devices of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    /// The CDI version that a runtime must support.
    pub cdi_version: Version,
    /// `vendor/class`.
    pub kind: String,
    /// Metadata, which never reaches a container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    /// The devices: at least one, with distinct names.
    pub devices: Vec<Device>,
    /// Applied once to a container that gets any of the devices.
    #[serde(default, skip_serializing_if = "is_default")]
    pub container_edits: ContainerEdits,
}

impl Spec {
    /// A spec that declares the lowest version that its content allows.
    pub fn new(kind: impl Into<String>, container_edits: ContainerEdits, devices: Vec<Device>) -> Self {
        let mut spec = Self {
            cdi_version: Version::V0_3_0,
            kind: kind.into(),
            annotations: BTreeMap::new(),
            devices,
            container_edits,
        };
        spec.cdi_version = spec.minimum_version();
        spec
    }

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

    /// The device with this unqualified name.
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name == name)
    }

    /// The spec's own edits, then each device's.
    pub fn all_edits(&self) -> impl Iterator<Item = &ContainerEdits> {
        std::iter::once(&self.container_edits)
            .chain(self.devices.iter().map(|device| &device.container_edits))
    }
}

/// Something that a container can ask for by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Device {
    /// The part after `=` in a qualified name.
    pub name: String,
    /// Metadata, which never reaches a container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    /// The edits for a container that gets this device. Must not be empty.
    pub container_edits: ContainerEdits,
}

impl Device {
    /// A device without annotations.
    pub fn new(name: impl Into<String>, container_edits: ContainerEdits) -> Self {
        Self { name: name.into(), annotations: BTreeMap::new(), container_edits }
    }
}

/// Changes to a container's OCI configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ContainerEdits {
    /// `KEY=VALUE`. Each replaces an earlier value of its key, the image's and the pod's included.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    /// Nodes to create, and to allow in the device cgroup.
    #[serde(skip_serializing_if = "is_default")]
    pub device_nodes: Vec<DeviceNode>,
    /// Network interfaces to move into the container.
    #[serde(skip_serializing_if = "is_default")]
    pub net_devices: Vec<NetDevice>,
    /// Appended to the container's hooks, duplicates too.
    #[serde(skip_serializing_if = "is_default")]
    pub hooks: Vec<Hook>,
    /// Each replaces an earlier mount with the same container path.
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: Vec<Mount>,
    /// Cache and memory bandwidth allocation.
    #[serde(skip_serializing_if = "is_default")]
    pub intel_rdt: Option<IntelRdt>,
    /// Supplementary groups for the container's process.
    #[serde(skip_serializing_if = "is_default")]
    pub additional_gids: Vec<u32>,
}

/// A device node. With a type and a major, the runtime needs no node on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DeviceNode {
    /// The node's path in the container.
    pub path: PathBuf,
    /// The node's path on the host. Defaults to `path`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_path: Option<PathBuf>,
    /// The node's type. Taken from the host's node if absent.
    #[serde(default, rename = "type", skip_serializing_if = "is_default")]
    pub node_type: Option<NodeType>,
    /// The major number. If 0, both numbers are taken from the host's node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub major: i64,
    /// The minor number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub minor: i64,
    /// Permission bits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub file_mode: Option<u32>,
    /// Cgroup access: letters of `rwm`, or `none`. All three if empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub permissions: String,
    /// The owner; the container's user if absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uid: Option<u32>,
    /// The group; the container's if absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gid: Option<u32>,
}

/// The kinds of node that `mknod` makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeType {
    /// A block device.
    #[serde(rename = "b")]
    Block,
    /// A character device.
    #[serde(rename = "c")]
    Character,
    /// An unbuffered character device.
    #[serde(rename = "u")]
    Unbuffered,
    /// A named pipe.
    #[serde(rename = "p")]
    Fifo,
}

/// A mount. A bind mount must list `bind` or `rbind` among its options.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    /// The source.
    pub host_path: PathBuf,
    /// The destination.
    pub container_path: PathBuf,
    /// As for `mount -o`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Vec<String>,
    /// The filesystem type.
    #[serde(default, rename = "type", skip_serializing_if = "is_default")]
    pub mount_type: String,
}

/// A program that the runtime runs at one point of a container's life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hook {
    /// The point in the container's life at which the hook runs.
    pub hook_name: HookName,
    /// The program: a host path, except for [`HookName::StartContainer`].
    pub path: PathBuf,
    /// The arguments, starting with `argv[0]`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// `KEY=VALUE`. If empty, some runtimes pass on the container's environment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    /// The timeout in seconds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout: Option<u32>,
}

/// The OCI hook points, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HookName {
    /// The deprecated form of `CreateRuntime`.
    Prestart,
    /// In the runtime's namespaces, before `pivot_root`.
    CreateRuntime,
    /// In the container's namespaces, before `pivot_root`.
    CreateContainer,
    /// Inside the container, before its process.
    StartContainer,
    /// After the process has started.
    Poststart,
    /// After the container is deleted.
    Poststop,
}

/// Intel Resource Director Technology settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct IntelRdt {
    /// The class of service: a directory name under `resctrl`.
    #[serde(rename = "closID", skip_serializing_if = "is_default")]
    pub clos_id: String,
    /// The L3 cache line of the schemata file.
    #[serde(skip_serializing_if = "is_default")]
    pub l3_cache_schema: String,
    /// The memory bandwidth line of the schemata file.
    #[serde(skip_serializing_if = "is_default")]
    pub mem_bw_schema: String,
    /// Lines of the schemata file.
    #[serde(skip_serializing_if = "is_default")]
    pub schemata: Option<Vec<String>>,
    /// Whether the container gets a monitoring group.
    #[serde(skip_serializing_if = "is_default")]
    pub enable_monitoring: bool,
}

/// A host network interface that moves into the container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetDevice {
    /// The interface's name on the host.
    pub host_interface_name: String,
    /// The interface's name in the container.
    pub name: String,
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

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
