//! Flags of `gpu-dra mps`.

use std::path::PathBuf;

use clap::Args;
use process::Fatal;

use super::logging::Logging;
use super::values::absolute;

#[derive(Args)]
pub struct MpsOptions {
    /// The plugin's volume root, which must have its host path
    #[arg(long, env = "VOLUME_ROOT", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins/gpu.nvidia.com")]
    volume_root: PathBuf,
    /// The kernel's /proc
    #[arg(long, env = "PROC_ROOT", default_value = "/proc", value_name = "DIR")]
    proc_root: PathBuf,
    /// Mount nothing and make no device nodes, as without root. Real clients can't use such a daemon
    #[arg(long)]
    unprivileged: bool,
    #[command(flatten)]
    logging: Logging,
}

impl MpsOptions {
    pub fn run(self) -> Result<(), Fatal> {
        self.logging.start();
        plugin::supervise_mps(&self.volume_root, &self.proc_root, self.unprivileged)
    }
}
