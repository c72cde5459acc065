//! Flags by which a command finds the plugin's files. In the plugin's pod, its variables set them.

use std::path::{Path, PathBuf};

use clap::Args;

use super::gates::FeatureGates;
use super::{NodeOptions, absolute};
use crate::DRIVER_NAME;

const CHART_VOLUME_ROOT: &str = "/var/lib/gpu-dra";

#[derive(Args, Debug)]
pub struct PlaceOptions {
    /// The parent of the plugin's own directory
    #[arg(long, env = "KUBELET_PLUGINS_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins")]
    kubelet_plugins_directory_path: PathBuf,
    /// Where the library volumes and the hook are [default: the plugin's own directory if it has them, else /var/lib/gpu-dra]
    #[arg(long, env = "VOLUME_ROOT", value_name = "DIR", value_parser = absolute)]
    volume_root: Option<PathBuf>,
    /// The plugin's gates, as in A=true,B=false
    #[arg(long, env = "FEATURE_GATES", default_value = "", value_name = "GATES")]
    pub feature_gates: FeatureGates,
}

impl PlaceOptions {
    pub fn plugin_directory(&self) -> PathBuf {
        self.kubelet_plugins_directory_path.join(DRIVER_NAME)
    }

    pub fn volume_root(&self, node: &NodeOptions) -> PathBuf {
        let own = || Some(self.plugin_directory()).filter(|directory| directory.join("volumes").is_dir());
        self.volume_root
            .clone()
            .or_else(own)
            .unwrap_or_else(|| node.through_host_root(Path::new(CHART_VOLUME_ROOT)))
    }
}
