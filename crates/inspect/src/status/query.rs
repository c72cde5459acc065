//! Which cluster to read, and which part of it to show.

use std::path::PathBuf;

pub struct Query {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub node: Option<String>,
    pub namespace: Option<String>,
}
