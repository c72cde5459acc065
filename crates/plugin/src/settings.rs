//! Everything that the operator has chosen for one driver on one node.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use cdi::SpecDir;
use model::layout::Layout;
use model::repair::RepairSettings;
use node::Host;
use prepare::Policy;
use process::http::Endpoint;
use store::{DomainClaims, Store};

pub struct Settings {
    pub node_name: String,
    pub host: Host,
    /// The driver's name and its state directory.
    pub store: Store,
    pub kubeconfig: Option<PathBuf>,
    /// Where the kubelet looks for plugins.
    pub registry_directory: PathBuf,
    /// The file in which the kubelet keeps its claims, on the host.
    pub kubelet_state: PathBuf,
    /// Where the library volumes and the hooks go. It has the same path on the host.
    pub volume_root: PathBuf,
    pub specs: SpecDir,
    pub probe_port: Option<u16>,
    /// How long a prepare waits for the API server.
    pub api_timeout: Duration,
    /// How long a prepare waits for a device that is held or unhealthy.
    pub device_wait_time: Duration,
    /// How long a device must have done no work for its claim's status to call it idle.
    pub idle_time: Duration,
    pub policy: Policy,
    /// `None` for the usual socket in the driver's root.
    pub fabric_manager: Option<nvidia::nvfm::Endpoint>,
    pub mig_layout: MigLayout,
    /// `None` if health checks are off.
    pub health: Option<HealthSettings>,
    pub metrics: MetricsSettings,
    /// `None` if enforcement is off.
    pub enforcement: Option<device_cgroup::Mode>,
    pub repair: RepairSettings,
    /// A file that exists while the node needs a reboot.
    pub reboot_sentinel: Option<PathBuf>,
    pub exempt_namespaces: Vec<String>,
    pub checks_cdi: bool,
    pub labels_clique: bool,
    pub forces_rollout: bool,
    pub mps_daemon_set: Option<DaemonPods>,
    /// The directory of the node's `nvidia-imex`, if gpu-dra runs that daemon.
    pub imex_daemon: Option<imex::Directory>,
    pub domain_claims: DomainClaims,
    pub ignores_device_plugins: bool,
    /// How long a device plugin must be away to count as gone.
    pub device_plugin_grace: Duration,
    pub removes_device_plugin_resources: bool,
    pub go_driver_namespaces: Vec<String>,
}

impl Settings {
    pub(crate) fn mps_daemons(&self) -> mps::Directory {
        mps::Directory::new(self.volume_root.join(node::MPS_DAEMONS), &self.host.proc_root)
    }
}

#[derive(Clone)]
pub struct MigLayout {
    /// The layout for a Node without the layout annotation.
    pub default: Layout,
    /// Whether a GPU that differs from the layout is repartitioned, and not only reported.
    pub applies: bool,
    /// The time between withdrawing a GPU and changing it, during which the scheduler's last allocations arrive.
    pub settle_time: Duration,
    /// The profiles to offer on the GPUs that have no layout. Empty for all.
    pub on_demand_profiles: Vec<String>,
}

#[derive(Clone)]
pub struct HealthSettings {
    /// The XIDs that make a device unschedulable.
    pub xids: BTreeSet<u64>,
    pub follows_recovery_action: bool,
    pub kmsg_path: PathBuf,
    pub repair: RepairSettings,
}

pub struct MetricsSettings {
    pub http: Option<Endpoint>,
    pub https: Option<Endpoint>,
    pub path: String,
    /// Without a directory, the certificate is self-signed.
    pub tls_directory: Option<PathBuf>,
    pub shows_tenants_to_anyone: bool,
}

/// A DaemonSet whose pods only the plugin replaces.
#[derive(Clone)]
pub struct DaemonPods {
    pub namespace: String,
    pub name: String,
    /// The checksum of the pod in this plugin's revision of the chart.
    pub checksum: String,
}
