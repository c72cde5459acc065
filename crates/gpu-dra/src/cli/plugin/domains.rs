//! Flags of `gpu-dra compute-domain-plugin`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use model::DriverName;
use node::Host;
use plugin::DaemonPods;
use plugin::domains::{Daemon, Settings};
use process::Fatal;
use store::{DomainClaims, Store};

use super::common::{CommonOptions, namespaced_name};
use crate::cli::domains::{ImexMode, SharedDomainOptions};
use crate::cli::endpoint::HttpOptions;
use crate::cli::gates::FeatureGates;
use crate::cli::logging::Logging;

#[derive(Args, Debug)]
pub struct DomainOptions {
    #[command(flatten)]
    common: CommonOptions,
    #[command(flatten)]
    shared: SharedDomainOptions,
    /// Who runs nvidia-imex
    #[arg(long, env = "IMEX_MODE", default_value = "driverManaged", value_name = "MODE", ignore_case = true)]
    imex_mode: ImexMode,
    /// The control socket of the administrator's nvidia-imex, inside the driver's root
    #[arg(
        long,
        env = "IMEX_HOST_SOCKET_PATH",
        default_value = "/etc/nvidia-imex/imex_ctrl.sock",
        value_name = "FILE"
    )]
    imex_host_socket_path: PathBuf,
    /// How many claims for ComputeDomains the node takes at once. With 0, it only runs nvidia-imex
    #[arg(long, env = "CLAIMS_PER_NODE", default_value_t = 32, value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(u8).range(..=128))]
    claims_per_node: u8,
    /// The DaemonSet whose pod on this node is replaced when it is outdated and the node has no job
    #[arg(long, env = "IMEX_DAEMONSET", value_name = "NAMESPACE/NAME", value_parser = namespaced_name)]
    imex_daemonset: Option<(String, String)>,
    /// It is replaced only while that DaemonSet's pods have this annotation checksum/imex-pod
    #[arg(long, env = "IMEX_POD_CHECKSUM", default_value = "", value_name = "TEXT")]
    imex_pod_checksum: String,
    /// Label the node with its NVLink clique, if it has one
    #[arg(long, env = "GPU_CLIQUE_LABEL_ENABLED")]
    gpu_clique_label_enabled: bool,
    /// The plugin's gates, as in A=true,B=false. Only DeviceMetadata matters here
    #[arg(long, env = "FEATURE_GATES", default_value = "", value_name = "GATES")]
    feature_gates: FeatureGates,
    #[command(flatten)]
    metrics: HttpOptions,
    #[command(flatten)]
    logging: Logging,
}

impl DomainOptions {
    pub fn run(self) -> Result<(), Fatal> {
        self.logging.start();
        plugin::domains::run(self.into_settings())
    }

    pub fn clean_node(self) -> Result<(), Fatal> {
        self.logging.start();
        plugin::domains::clean_node(&self.into_settings())
    }

    fn into_settings(self) -> Settings {
        let common = self.common;
        let (kubelet_state, plugins) = (common.kubelet_state(), common.kubelet_plugins_directory_path);
        let (host, gpu_store) = (Host::from(common.node), Store::new(&plugins, DriverName::GPU));
        let pods = |(namespace, name)| DaemonPods { namespace, name, checksum: self.imex_pod_checksum };
        let socket = &self.imex_host_socket_path;
        Settings {
            node_name: common.node_name,
            namespace: self.shared.namespace,
            daemon: match self.imex_mode {
                ImexMode::DriverManaged => Daemon::Own(self.imex_daemonset.map(pods)),
                ImexMode::HostManaged => {
                    Daemon::OfTheHost(host.driver_root.join(socket.strip_prefix("/").unwrap_or(socket)))
                }
            },
            host,
            claims: DomainClaims::new(&plugins),
            volume_root: common.volume_root.unwrap_or_else(|| gpu_store.directory.clone()),
            gpu_store,
            imex: common.imex.open(),
            kubeconfig: common.kubeconfig,
            registry_directory: common.kubelet_registrar_directory_path,
            kubelet_state,
            specs: cdi::SpecDir::new(&common.cdi_root, common.cdi_format),
            probe_port: common.healthcheck_port.try_into().ok(),
            metrics: self.metrics.endpoint(),
            api_timeout: Duration::from_secs(common.kube_api_timeout),
            device_wait_time: Duration::from_secs(common.device_wait_time),
            tickets: self.claims_per_node,
            all_channels_namespaces: self.shared.all_channels_namespaces,
            checks_cdi: !common.skip_cdi_check,
            device_metadata: self.feature_gates.device_metadata(),
            labels_clique: self.gpu_clique_label_enabled,
        }
    }
}
