//! Flags of `devices` and `doctor`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use inspect::{devices, doctor};
use kubectl::cli::output;
use output::Output;
use process::Fatal;

use super::fabric_manager::FabricManagerOptions;
use super::node::NodeOptions;
use super::places::PlaceOptions;
use super::plugin::EnforcementOptions;
use super::values::absolute;

#[derive(Args)]
pub struct DevicesOptions {
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    places: PlaceOptions,
    /// json also gives the devices as they are published
    #[arg(short, long, default_value = "text", value_name = "FORMAT", value_parser = output())]
    output: Output,
}

impl DevicesOptions {
    pub fn run(self) -> Result<(), Fatal> {
        devices::run(&self.places.on(self.node.into()), self.output)
    }
}

#[derive(Args)]
pub struct DoctorOptions {
    /// Check the whole cluster from here, as `kubectl gpu-dra doctor` does
    #[arg(long, conflicts_with = "bundle")]
    cluster: bool,
    /// This node's name in the cluster [default: its host name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    places: PlaceOptions,
    /// A kubeconfig file [default: $KUBECONFIG, else ~/.kube/config, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where the kubelet looks for plugins
    #[arg(long, env = "KUBELET_REGISTRAR_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins_registry")]
    kubelet_registrar_directory_path: PathBuf,
    /// Where the plugin writes CDI specs [default: /var/run/cdi or /etc/cdi, whichever has them]
    #[arg(long, env = "CDI_ROOT", value_name = "DIR")]
    cdi_root: Option<PathBuf>,
    #[command(flatten)]
    fabric_manager: FabricManagerOptions,
    #[command(flatten)]
    enforcement: EnforcementOptions,
    /// Seconds that the API server gets for each answer
    #[arg(long, env = "KUBE_API_TIMEOUT", default_value_t = 10, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=40))]
    kube_api_timeout: u64,
    /// Also save what a maintainer needs, with no secrets or tenants' names; - prints that instead of the findings
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// How the findings are written
    #[arg(short, long, default_value = "text", value_name = "FORMAT", value_parser = output())]
    output: Output,
}

impl DoctorOptions {
    pub fn run(self) -> Result<(), Fatal> {
        if self.cluster {
            return kubectl::doctor::run(
                &kubectl::Access { kubeconfig: self.kubeconfig, context: None },
                self.output,
            );
        }
        let settings = doctor::Settings {
            enforcement: self.enforcement.mode(),
            installation: self.places.on(self.node.into()),
            node_name: self.node_name,
            kubeconfig: self.kubeconfig,
            registry_directory: self.kubelet_registrar_directory_path,
            cdi_root: self.cdi_root,
            api_timeout: Duration::from_secs(self.kube_api_timeout),
            bundle: self.bundle,
            fabric_manager: self.fabric_manager.endpoint(),
        };
        doctor::run(&settings, self.output)
    }
}
