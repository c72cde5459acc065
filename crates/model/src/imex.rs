//! The names that the plugin and the controller share for IMEX channels.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::DeviceAttribute;

/// Set to `<cluster UUID>.<clique ID>` while the node's NVLink fabric is ready.
pub const CLIQUE_LABEL: &str = "nvidia.com/gpu.clique";
/// The number of IMEX channels that the node's NVIDIA driver has. Only the plugin sets this label.
pub const CHANNELS_LABEL: &str = "gpu.nvidia.com/imex-channels";
/// Set to `<domain>.<clique>` by an operator or another tool. It overrides the detected clique.
pub const DOMAIN_LABEL: &str = "nvidia.com/gpu.imex-domain";
/// The plugin sets this label on a node that has [`DOMAIN_LABEL`] while the node can't use its channels.
pub const NOT_READY_LABEL: &str = "gpu.nvidia.com/fabric-not-ready";

const DEVICE_PREFIX: &str = "imex-channel-";

pub fn device_name(channel: u32) -> String {
    format!("{DEVICE_PREFIX}{channel}")
}

pub fn attributes(channel: u32) -> BTreeMap<String, DeviceAttribute> {
    BTreeMap::from([
        ("type".into(), DeviceAttribute { string: Some("imex-channel".into()), ..Default::default() }),
        ("channel".into(), DeviceAttribute { int: Some(channel.into()), ..Default::default() }),
    ])
}

pub fn channel_of(device: &str) -> Option<u32> {
    device.strip_prefix(DEVICE_PREFIX)?.parse().ok().filter(|channel| device_name(*channel) == device)
}

/// The pool that [`DOMAIN_LABEL`] assigns the node to, if the label is set.
pub fn declared_pool(labels: &BTreeMap<String, String>) -> Option<&str> {
    labels.get(DOMAIN_LABEL).map(String::as_str).filter(|pool| !pool.is_empty())
}
