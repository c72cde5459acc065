//! Flags by which a command finds the plugin's files. In the plugin's pod, the pod's environment variables set them.

use std::path::{Path, PathBuf};

use clap::Args;
use inspect::Installation;
use model::DriverName;
use node::Host;
use store::{DomainClaims, Store};

use super::gates::FeatureGates;
use super::values::absolute;

const CHART_VOLUME_ROOT: &str = "/var/lib/gpu-dra";

#[derive(Args, Debug)]
pub struct ImexDirectory {
    /// The directory that the plugins share with the IMEX pod. A reboot should empty it
    #[arg(long, env = "IMEX_DIRECTORY", default_value = "/run/gpu-dra/imex", value_name = "DIR", value_parser = absolute)]
    imex_directory: PathBuf,
}

impl ImexDirectory {
    pub fn open(&self) -> imex::Directory {
        imex::Directory::new(&self.imex_directory)
    }
}

#[derive(Args, Debug)]
pub struct PlaceOptions {
    /// The parent of the plugin's own directory
    #[arg(long, env = "KUBELET_PLUGINS_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins")]
    kubelet_plugins_directory_path: PathBuf,
    /// Where the library volumes and the hook are [default: the plugin's own directory if it has them, else /var/lib/gpu-dra]
    #[arg(long, env = "VOLUME_ROOT", value_name = "DIR", value_parser = absolute)]
    volume_root: Option<PathBuf>,
    #[command(flatten)]
    imex: ImexDirectory,
    /// The plugin's gates, as in A=true,B=false
    #[arg(long, env = "FEATURE_GATES", default_value = "", value_name = "GATES")]
    feature_gates: FeatureGates,
}

impl PlaceOptions {
    pub fn on(self, host: Host) -> Installation {
        let store = Store::new(&self.kubelet_plugins_directory_path, DriverName::GPU);
        let own = || Some(store.directory.clone()).filter(|directory| directory.join(node::VOLUMES).is_dir());
        let volume_root = self
            .volume_root
            .or_else(own)
            .unwrap_or_else(|| host.through_host_root(Path::new(CHART_VOLUME_ROOT)));
        let (imex, domain_claims) =
            (self.imex.open(), DomainClaims::new(&self.kubelet_plugins_directory_path));
        Installation {
            host,
            store,
            imex,
            domain_claims,
            volume_root,
            checks_health: self.feature_gates.health_check(),
            partitions_on_demand: self.feature_gates.dynamic_mig(),
            bus_features: self.feature_gates.bus_features(),
        }
    }
}
