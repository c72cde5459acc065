//! The settings of `gpu-dra doctor`.

use std::path::PathBuf;
use std::time::Duration;

use crate::local::Installation;

pub struct Settings {
    pub installation: Installation,
    /// Defaults to the host name.
    pub node_name: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub registry_directory: PathBuf,
    /// If `None`, the usual CDI directories are searched.
    pub cdi_root: Option<PathBuf>,
    pub fabric_manager: Option<nvidia::nvfm::Endpoint>,
    /// `None` if enforcement is off.
    pub enforcement: Option<device_cgroup::Mode>,
    pub api_timeout: Duration,
    /// Where to save a bundle for a bug report. `-` prints it in place of the findings.
    pub bundle: Option<PathBuf>,
}
