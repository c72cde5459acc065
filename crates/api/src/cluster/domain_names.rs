//! The names of ComputeDomains' objects, labels and annotations.

/// The DeviceClass that a domain's template requests.
pub const CHANNEL_CLASS: &str = "compute-domain-default-channel.nvidia.com";
/// The finalizer of domains and templates, and the label that has a domain's UID.
pub const DOMAIN_KEY: &str = "resource.nvidia.com/computeDomain";
/// The label that tells a workload's template from the template of one of the Go driver's daemons.
pub const TARGET_LABEL: &str = "resource.nvidia.com/computeDomainTarget";

/// A domain's annotation with its channel. Users can write it, so no channel is granted on its word.
pub const CHANNEL_ANNOTATION: &str = "gpu.nvidia.com/imex-channel";
/// A domain's annotation that says why it is not ready. The Go driver's schema has no field for that.
pub const NOT_READY_ANNOTATION: &str = "gpu.nvidia.com/not-ready";

/// The label of each of the controller's ConfigMaps.
pub const STATE_LABEL: &str = "gpu.nvidia.com/imex-state";
/// The name of the ConfigMap in which the controller says that it serves the domains.
pub const SERVING: &str = "imex-serving";

/// The containers by which the controller knows the chart's pods.
pub const PLUGIN_CONTAINER: &str = "compute-domains";
pub const DAEMON_CONTAINER: &str = "imex";

/// Why a namespace does not get `allocationMode: All`, for the domain's status and for the claim's error.
pub fn all_is_refused(namespace: &str) -> String {
    format!(
        "allocationMode All opens every job's channel, so the namespace {namespace} needs an administrator to list it \
         in the Helm value resources.computeDomains.allChannelsNamespaces"
    )
}
