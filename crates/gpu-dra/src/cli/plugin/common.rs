//! Flags that both of a node's plugins have.

use std::path::PathBuf;

use clap::Args;

use crate::cli::node::NodeOptions;
use crate::cli::places::ImexDirectory;
use crate::cli::values::absolute;

#[derive(Args, Debug)]
pub struct CommonOptions {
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
    pub kubelet_plugins_directory_path: PathBuf,
    /// Where the library volumes and the hook go [default: the plugin's own directory]
    #[arg(long, env = "VOLUME_ROOT", value_name = "DIR", value_parser = absolute)]
    pub volume_root: Option<PathBuf>,
    /// Where the container runtime reads CDI specs
    #[arg(long, env = "CDI_ROOT", default_value = "/etc/cdi", value_name = "DIR")]
    pub cdi_root: PathBuf,
    /// json or yaml
    #[arg(long, env = "CDI_FORMAT", default_value = "json", value_name = "FORMAT")]
    pub cdi_format: cdi::Format,
    /// The port of the gRPC probes: -1 for none, 0 for any
    #[arg(long, env = "HEALTHCHECK_PORT", default_value_t = -1, allow_negative_numbers = true, value_name = "PORT")]
    #[arg(value_parser = clap::value_parser!(i32).range(..=65535))]
    pub healthcheck_port: i32,
    /// Seconds for which a prepare waits for an unreachable API server
    #[arg(long, env = "KUBE_API_TIMEOUT", default_value_t = 10, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=40))]
    pub kube_api_timeout: u64,
    /// Seconds for which a prepare waits for a device that is still held, or unhealthy
    #[arg(long, env = "DEVICE_WAIT_TIME", default_value_t = 35, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=40))]
    pub device_wait_time: u64,
    /// Prepare claims even if containerd says that CDI is off
    #[arg(long, env = "SKIP_CDI_CHECK")]
    pub skip_cdi_check: bool,
    #[command(flatten)]
    pub imex: ImexDirectory,
}

impl CommonOptions {
    /// The file in which the kubelet keeps its claims.
    pub fn kubelet_state(&self) -> PathBuf {
        self.kubelet_plugins_directory_path.with_file_name("dra_manager_state")
    }
}

pub fn namespaced_name(text: &str) -> Result<(String, String), &'static str> {
    let (namespace, name) = text.trim().split_once('/').ok_or("expected NAMESPACE/NAME")?;
    Ok((namespace.into(), name.into()))
}

/// Validates the node's name, since it goes into field selectors and object names.
fn node_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_name = text.len() <= 253
        && text.starts_with(is_plain)
        && text.chars().all(|c| is_plain(c) || "-.".contains(c));
    is_name
        .then(|| text.into())
        .ok_or("a node's name is up to 253 lower-case letters, digits, dashes and dots")
}
