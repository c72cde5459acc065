//! Flags of `gpu-dra plugin`.

mod common;
mod domains;
mod enforcement;
mod health;
mod metrics;
mod mig;
mod repair;
mod sharing;

use std::time::Duration;

use clap::Args;
use model::DriverName;
use model::devices::{MpsForShares, Shares};
use model::repair::RepairMode;
use plugin::{DaemonPods, Policy, Settings};
use process::Fatal;
use store::{DomainClaims, Store};

use self::common::{CommonOptions, namespaced_name};
pub use self::domains::DomainOptions;
pub use self::enforcement::EnforcementOptions;
use self::health::HealthOptions;
use self::metrics::MetricsOptions;
use self::mig::MigOptions;
use self::repair::RepairOptions;
use self::sharing::SharingOptions;
use super::fabric_manager::FabricManagerOptions;
use super::gates::FeatureGates;
use super::logging::Logging;

#[derive(Args, Debug)]
pub struct PluginOptions {
    #[command(flatten)]
    common: CommonOptions,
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
    /// Check gpu-dra's own nvidia-imex before a channel is prepared, and pause it for a GPU's reset
    #[arg(long, env = "OWN_IMEX_DAEMON")]
    own_imex_daemon: bool,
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
    fabric_manager: FabricManagerOptions,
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
        let (gates, sharing, common) = (self.feature_gates, self.sharing, self.common);
        let store = Store::new(&common.kubelet_plugins_directory_path, DriverName::GPU);
        let mps_daemon_set =
            |(namespace, name)| DaemonPods { namespace, name, checksum: self.mps_pod_checksum };
        Settings {
            idle_time: Duration::from_secs(self.metrics.idle_time),
            kubelet_state: common.kubelet_state(),
            imex_daemon: self.own_imex_daemon.then(|| common.imex.open()),
            domain_claims: DomainClaims::new(&common.kubelet_plugins_directory_path),
            node_name: common.node_name,
            host: common.node.into(),
            kubeconfig: common.kubeconfig,
            registry_directory: common.kubelet_registrar_directory_path,
            volume_root: common.volume_root.unwrap_or_else(|| store.directory.clone()),
            store,
            specs: cdi::SpecDir::new(&common.cdi_root, common.cdi_format),
            probe_port: common.healthcheck_port.try_into().ok(),
            api_timeout: Duration::from_secs(common.kube_api_timeout),
            device_wait_time: Duration::from_secs(common.device_wait_time),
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
                device_metadata: gates.device_metadata(),
                bus_features: gates.bus_features(),
            },
            fabric_manager: self.fabric_manager.endpoint(),
            mig_layout: self.mig.into(),
            health: gates.health_check().then(|| self.health.into_settings(self.repair.settings())),
            repair: self.repair.settings(),
            reboot_sentinel: self.repair.reboot_sentinel,
            metrics: self.metrics.into(),
            enforcement: self.enforcement.mode(),
            exempt_namespaces: self.enforcement.exempt_namespaces,
            checks_cdi: !common.skip_cdi_check,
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
