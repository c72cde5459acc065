//! `gpu-dra mps`: runs the MPS control daemons that the plugin's records call for.

use std::path::PathBuf;

use crate::claims::MPS_DIRECTORY;
use crate::cli::{Logging, absolute};
use crate::{Fatal, runtime};

#[derive(clap::Args)]
pub struct Options {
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

/// The daemons end with this process.
pub fn run(options: Options) -> Result<(), Fatal> {
    options.logging.start();
    let directory = mps::Directory::new(options.volume_root.join(MPS_DIRECTORY), &options.proc_root);
    let usual = mps::Options::default();
    let how = mps::Options { privileged: usual.privileged && !options.unprivileged, ..usual };
    runtime::run(async |stop| {
        let (failed, failure) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().spawn(move || failed.send(mps::supervise(&directory, how)))?;
        stop.or_failure_of(async { Ok(failure.await??) }).await
    })
}
