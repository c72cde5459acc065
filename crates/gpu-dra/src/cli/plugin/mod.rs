//! Flags of `gpu-dra plugin`.

mod enforcement;
mod health;
mod sharing;

use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;

use self::enforcement::EnforcementOptions;
use self::health::HealthOptions;
use self::sharing::SharingOptions;
pub use self::sharing::{MpsForShares, Shares};
use super::gates::FeatureGates;
use super::logging::Logging;
use super::node::absolute;
use super::{MigOptions, NodeOptions};
use crate::DRIVER_NAME;

#[derive(Args, Debug)]
pub struct PluginOptions {
    /// This node's name in the cluster
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    pub node_name: String,
    #[command(flatten)]
    pub node: NodeOptions,
    /// A kubeconfig file [default: $KUBECONFIG, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Where the kubelet looks for plugins
    #[arg(long, env = "KUBELET_REGISTRAR_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins_registry")]
    pub kubelet_registrar_directory_path: PathBuf,
    /// The parent of the plugin's own directory
    #[arg(long, env = "KUBELET_PLUGINS_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins")]
    kubelet_plugins_directory_path: PathBuf,
    /// Where the library volumes and the hook go [default: the plugin's own directory]
    #[arg(long, env = "VOLUME_ROOT", value_name = "DIR", value_parser = absolute)]
    volume_root: Option<PathBuf>,
    /// Where the container runtime reads CDI specs
    #[arg(long, env = "CDI_ROOT", default_value = "/etc/cdi", value_name = "DIR")]
    pub cdi_root: PathBuf,
    /// json or yaml
    #[arg(long, env = "CDI_FORMAT", default_value = "json", value_name = "FORMAT")]
    pub cdi_format: cdi::Format,
    /// The port of the gRPC probes: -1 for none, 0 for any
    #[arg(long, env = "HEALTHCHECK_PORT", default_value_t = -1, allow_negative_numbers = true, value_name = "PORT")]
    #[arg(value_parser = clap::value_parser!(i32).range(..=65535))]
    healthcheck_port: i32,
    /// Seconds for which a prepare waits for an unreachable API server
    #[arg(long, env = "KUBE_API_TIMEOUT", default_value_t = 10, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=40))]
    pub kube_api_timeout: u64,
    /// Seconds for which a prepare waits for a device that is still held, or unhealthy
    #[arg(long, env = "DEVICE_WAIT_TIME", default_value_t = 35, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=40))]
    pub device_wait_time: u64,
    /// Where to serve metrics, as in :8080 or 127.0.0.1:8080; empty for nowhere
    #[arg(long, env = "HTTP_ENDPOINT", default_value = "", value_name = "ADDRESS")]
    pub http_endpoint: Endpoint,
    /// The metrics' path
    #[arg(long, env = "METRICS_PATH", default_value = "/metrics", value_name = "PATH")]
    pub metrics_path: String,
    /// The Go driver's gates, as in A=true,B=false
    #[arg(long, env = "FEATURE_GATES", default_value = "", value_name = "GATES")]
    pub feature_gates: FeatureGates,
    /// Offer also the GPUs that a device plugin hands out. Two pods may then get the same one
    #[arg(long, env = "IGNORE_DEVICE_PLUGINS")]
    pub ignore_device_plugins: bool,
    /// Prepare claims even if containerd says that CDI is off
    #[arg(long, env = "SKIP_CDI_CHECK")]
    pub skip_cdi_check: bool,
    /// Label the node with its NVLink clique, if it has one
    #[arg(long, env = "GPU_CLIQUE_LABEL_ENABLED", action = clap::ArgAction::Set, num_args = 0..=1, value_name = "BOOL")]
    #[arg(default_value_t = true, default_missing_value = "true")]
    pub gpu_clique_label_enabled: bool,
    #[command(flatten)]
    pub mig: MigOptions,
    #[command(flatten)]
    pub health: HealthOptions,
    #[command(flatten)]
    pub sharing: SharingOptions,
    #[command(flatten)]
    pub enforcement: EnforcementOptions,
    #[command(flatten)]
    pub logging: Logging,
    /// Flags of the Go driver that change nothing here.
    #[arg(long = "namespace", hide = true, action = clap::ArgAction::Append, aliases = [
        "kube-api-qps", "kube-api-burst", "image-name", "image-pull-secrets", "image-pull-policy",
        "service-account-name", "nvidia-cdi-hook-path",
    ])]
    _without_effect: Vec<String>,
}

impl PluginOptions {
    pub fn plugin_directory(&self) -> PathBuf {
        self.kubelet_plugins_directory_path.join(DRIVER_NAME)
    }

    /// The file in which the kubelet keeps its claims, on the host.
    pub fn kubelet_state(&self) -> PathBuf {
        self.kubelet_plugins_directory_path.with_file_name("dra_manager_state")
    }

    pub fn volume_root(&self) -> PathBuf {
        self.volume_root.clone().unwrap_or_else(|| self.plugin_directory())
    }

    pub fn shares(&self) -> Shares {
        if self.feature_gates.consumable_shares() { self.sharing.consumable_shares } else { Shares::Disabled }
    }

    pub fn probe_port(&self) -> Option<u16> {
        self.healthcheck_port.try_into().ok()
    }
}

/// An address, unless any will do, and a port.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint(pub Option<(Option<IpAddr>, u16)>);

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let address = match host {
                "" => None,
                "localhost" => Some(IpAddr::from([127, 0, 0, 1])),
                _ => Some(host.trim_matches(['[', ']']).parse().ok()?),
            };
            Some((address, port.parse().ok()?))
        };
        let endpoint = (!text.is_empty())
            .then(|| parse().ok_or("expected a port, as in :8080, with or without an IP address"));
        endpoint.transpose().map(Self)
    }
}

/// The name goes into field selectors and object names.
fn node_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_name = text.len() <= 253
        && text.starts_with(is_plain)
        && text.chars().all(|c| is_plain(c) || "-.".contains(c));
    is_name
        .then(|| text.into())
        .ok_or("a node's name is up to 253 lower-case letters, digits, dashes and dots")
}
