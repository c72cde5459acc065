//! Everything that the operator has chosen for ComputeDomains on one node.

use std::path::PathBuf;
use std::time::Duration;

use cdi::SpecDir;
use node::Host;
use process::http::Endpoint;
use store::{DomainClaims, Store};

use crate::settings::DaemonPods;

pub struct Settings {
    pub node_name: String,
    /// The namespace of the controller's ConfigMaps.
    pub namespace: String,
    pub host: Host,
    pub claims: DomainClaims,
    /// The state of `gpu.nvidia.com`, which shares the node's GPUs, volumes and daemon.
    pub gpu_store: Store,
    pub imex: imex::Directory,
    pub daemon: Daemon,
    pub kubeconfig: Option<PathBuf>,
    pub registry_directory: PathBuf,
    /// The file in which the kubelet keeps its claims, on the host.
    pub kubelet_state: PathBuf,
    pub volume_root: PathBuf,
    pub specs: SpecDir,
    pub probe_port: Option<u16>,
    pub metrics: Option<(Endpoint, String)>,
    pub api_timeout: Duration,
    /// How long a prepare waits for the fabric and the daemon.
    pub device_wait_time: Duration,
    /// How many claims the node takes at once. With none, the plugin only runs the daemon, for the IMEX pools.
    pub tickets: u8,
    pub all_channels_namespaces: Vec<String>,
    pub checks_cdi: bool,
    /// Whether a new claim's containers get files that describe their devices.
    pub device_metadata: bool,
    pub labels_clique: bool,
}

/// Who runs the node's `nvidia-imex`.
pub enum Daemon {
    /// The IMEX pod does. With its DaemonSet given, the plugin also replaces an outdated pod.
    Own(Option<DaemonPods>),
    /// The administrator does. The path is that of its control socket, as this process sees it.
    OfTheHost(PathBuf),
}
