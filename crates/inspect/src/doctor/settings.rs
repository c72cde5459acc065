//! What `doctor` is told about the node and its cluster.

use std::path::PathBuf;
use std::time::Duration;

use crate::local::Installation;

pub struct Settings {
    pub installation: Installation,
    /// Without a name, the host's name stands in.
    pub node_name: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub registry_directory: PathBuf,
    /// Without a directory, the usual ones are searched.
    pub cdi_root: Option<PathBuf>,
    pub api_timeout: Duration,
    /// Where to save a bundle for a bug report. `-` prints it in place of the findings.
    pub bundle: Option<PathBuf>,
}
