//! Flags of `gpu-dra plugin`.

mod enforcement;
mod health;
mod metrics;
mod mig;
mod repair;
mod sharing;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use model::DriverName;
use model::devices::{MpsForShares, Shares};
use model::repair::RepairMode;
use plugin::{MpsDaemonSet, Policy, Settings};
use process::Fatal;
use store::Store;

use self::enforcement::EnforcementOptions;
use self::health::HealthOptions;
use self::metrics::MetricsOptions;
use self::mig::MigOptions;
use self::repair::RepairOptions;
use self::sharing::SharingOptions;
use super::gates::FeatureGates;
use super::logging::Logging;
use super::node::NodeOptions;
use super::values::absolute;

#[derive(Args, Debug)]
pub struct PluginOptions {
    /// This node's name in the cluster
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node_name: String,
    #[command(flatten)]
    node: NodeOptions,
    /// A kubeconfig file [default: $KUBECONFIG, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where the kubelet looks for plugins
    #[arg(long, env = "KUBELET_REGISTRAR_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins_registry")]
    kubelet_registrar_directory_path: PathBuf,
    /// The parent of the plugin's own directory
    #[arg(long, env = "KUBELET_PLUGINS_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins")]
    kubelet_plugins_directory_path: PathBuf,
    /// Where the library volumes and the hook go [default: the plugin's own directory]
    #[arg(long, env = "VOLUME_ROOT", value_name = "DIR", value_parser = absolute)]
    volume_root: Option<PathBuf>,
    /// Where the container runtime reads CDI specs
    #[arg(long, env = "CDI_ROOT", default_value = "/etc/cdi", value_name = "DIR")]
    cdi_root: PathBuf,
    /// json or yaml
    #[arg(long, env = "CDI_FORMAT", default_value = "json", value_name = "FORMAT")]
    cdi_format: cdi::Format,
    /// The port of the gRPC probes: -1 for none, 0 for any
    #[arg(long, env = "HEALTHCHECK_PORT", default_value_t = -1, allow_negative_numbers = true, value_name = "PORT")]
    #[arg(value_parser = clap::value_parser!(i32).range(..=65535))]
    healthcheck_port: i32,
    /// Seconds for which a prepare waits for an unreachable API server
    #[arg(long, env = "KUBE_API_TIMEOUT", default_value_t = 10, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=40))]
    kube_api_timeout: u64,
    /// Seconds for which a prepare waits for a device that is still held, or unhealthy
    #[arg(long, env = "DEVICE_WAIT_TIME", default_value_t = 35, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=40))]
    device_wait_time: u64,
    #[command(flatten)]
    metrics: MetricsOptions,
    /// Register even without a driver that works, while the earlier pod of a rollout still serves GPUs
    #[arg(long, env = "FORCE_ROLLOUT")]
    force_rollout: bool,
    /// The DaemonSet whose pod on this node is replaced when it is outdated and has no client
    #[arg(long, env = "MPS_DAEMONSET", value_name = "NAMESPACE/NAME", value_parser = namespaced_name)]
    mps_daemonset: Option<(String, String)>,
    /// It is replaced only while that DaemonSet's pods have this annotation checksum/mps-pod
    #[arg(long, env = "MPS_POD_CHECKSUM", default_value = "", value_name = "TEXT")]
    mps_pod_checksum: String,
    /// Take a device plugin's resources out of the Node's status once it has gone
    #[arg(long, env = "REMOVE_DEVICE_PLUGIN_RESOURCES")]
    remove_device_plugin_resources: bool,
    /// Where to delete the Go driver's MPS Deployments of this node, once their claims have ended
    #[arg(long, env = "GO_DRIVER_NAMESPACES", value_delimiter = ',', value_name = "LIST")]
    go_driver_namespaces: Vec<String>,
    /// The Go driver's gates, as in A=true,B=false
    #[arg(long, env = "FEATURE_GATES", default_value = "", value_name = "GATES")]
    feature_gates: FeatureGates,
    /// Also publish the GPUs that a device plugin hands out. Two pods may then get the same GPU
    #[arg(long, env = "IGNORE_DEVICE_PLUGINS")]
    ignore_device_plugins: bool,
    /// Seconds for which a device plugin must be away before it counts as gone for good
    #[arg(long, env = "DEVICE_PLUGIN_GRACE_TIME", default_value_t = 300, value_name = "SECONDS")]
    device_plugin_grace_time: u32,
    /// Prepare claims even if containerd says that CDI is off
    #[arg(long, env = "SKIP_CDI_CHECK")]
    skip_cdi_check: bool,
    /// Label the node with its NVLink clique, if it has one
    #[arg(long, env = "GPU_CLIQUE_LABEL_ENABLED", action = clap::ArgAction::Set, num_args = 0..=1, value_name = "BOOL")]
    #[arg(default_value_t = true, default_missing_value = "true")]
    gpu_clique_label_enabled: bool,
    /// Let claims set a whole GPU's power limit and lock its clocks
    #[arg(long, env = "ALLOW_POWER_SETTINGS")]
    allow_power_settings: bool,
    /// The highest graphics clock that a claim may lock [default: the card's highest]
    #[arg(long, env = "MAX_GRAPHICS_MHZ", value_name = "MHZ")]
    max_graphics_mhz: Option<u32>,
    #[command(flatten)]
    repair: RepairOptions,
    #[command(flatten)]
    mig: MigOptions,
    #[command(flatten)]
    health: HealthOptions,
    #[command(flatten)]
    sharing: SharingOptions,
    #[command(flatten)]
    enforcement: EnforcementOptions,
    #[command(flatten)]
    logging: Logging,
    /// Flags of the Go driver that change nothing here.
    #[arg(long = "namespace", hide = true, action = clap::ArgAction::Append, aliases = [
        "kube-api-qps", "kube-api-burst", "image-name", "image-pull-secrets", "image-pull-policy",
        "service-account-name", "nvidia-cdi-hook-path",
    ])]
    _without_effect: Vec<String>,
}

impl PluginOptions {
    pub fn run(self) -> Result<(), Fatal> {
        self.logging.start();
        for gate in self.feature_gates.unsupported() {
            tracing::warn!("the feature gate {gate} is on, but this release lacks that feature");
        }
        if self.sharing.mps_for_shares != MpsForShares::Off && !self.feature_gates.mps() {
            return Err("--mps-for-shares needs the feature gate MPSSupport=true".into());
        }
        if self.repair.mode > RepairMode::Observe && !self.feature_gates.health_check() {
            return Err(
                "--repair needs health checks; remove the feature gate NVMLDeviceHealthCheck=false".into()
            );
        }
        plugin::run(&self.into_settings())
    }

    /// Flags that contradict each other must not stop an uninstall, so this checks none.
    pub fn clean_node(self) -> Result<(), Fatal> {
        self.logging.start();
        plugin::clean_node(&self.into_settings())
    }

    fn into_settings(self) -> Settings {
        let (gates, sharing) = (self.feature_gates, self.sharing);
        let store = Store::new(&self.kubelet_plugins_directory_path, DriverName::GPU);
        let mps_daemon_set =
            |(namespace, name)| MpsDaemonSet { namespace, name, checksum: self.mps_pod_checksum };
        Settings {
            node_name: self.node_name,
            host: self.node.into(),
            kubeconfig: self.kubeconfig,
            registry_directory: self.kubelet_registrar_directory_path,
            kubelet_state: self.kubelet_plugins_directory_path.with_file_name("dra_manager_state"),
            volume_root: self.volume_root.unwrap_or_else(|| store.directory.clone()),
            store,
            specs: cdi::SpecDir::new(&self.cdi_root, self.cdi_format),
            probe_port: self.healthcheck_port.try_into().ok(),
            api_timeout: Duration::from_secs(self.kube_api_timeout),
            device_wait_time: Duration::from_secs(self.device_wait_time),
            policy: Policy {
                on_demand: gates.dynamic_mig(),
                allows_time_slicing: gates.time_slicing(),
                allows_mps: gates.mps(),
                shares: if gates.consumable_shares() { sharing.consumable_shares } else { Shares::Disabled },
                mps_for_shares: sharing.mps_for_shares,
                mps_across_namespaces: sharing.mps_share_across_namespaces,
                allows_power_settings: self.allow_power_settings,
                max_graphics_mhz: self.max_graphics_mhz,
                hard_memory_limits: sharing.hard_memory_limits,
                checks_hand_over: !self.repair.skip_hand_over_check,
            },
            mig_layout: self.mig.into(),
            health: gates.health_check().then(|| self.health.into_settings(self.repair.settings())),
            repair: self.repair.settings(),
            reboot_sentinel: self.repair.reboot_sentinel,
            metrics: self.metrics.into(),
            enforcement: self.enforcement.mode(),
            exempt_namespaces: self.enforcement.exempt_namespaces,
            checks_cdi: !self.skip_cdi_check,
            labels_clique: self.gpu_clique_label_enabled,
            forces_rollout: self.force_rollout,
            mps_daemon_set: self.mps_daemonset.map(mps_daemon_set),
            ignores_device_plugins: self.ignore_device_plugins,
            device_plugin_grace: Duration::from_secs(self.device_plugin_grace_time.into()),
            removes_device_plugin_resources: self.remove_device_plugin_resources,
            go_driver_namespaces: self.go_driver_namespaces,
        }
    }
}

fn namespaced_name(text: &str) -> Result<(String, String), &'static str> {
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
