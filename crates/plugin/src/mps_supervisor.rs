//! `gpu-dra mps`: runs the MPS control daemons that the plugin's records call for.

use std::path::Path;

use process::{Fatal, supervisor};

/// The daemons end with this process.
pub fn supervise_mps(volume_root: &Path, proc_root: &Path, is_unprivileged: bool) -> Result<(), Fatal> {
    let directory = mps::Directory::new(volume_root.join(node::MPS_DAEMONS), proc_root);
    let usual = mps::Options::default();
    let how = mps::Options { privileged: usual.privileged && !is_unprivileged, ..usual };
    process::run(async |stop| {
        let failure =
            supervisor::spawn_thread("the MPS supervisor", move || mps::supervise(&directory, how))?;
        stop.or_failure_of(async { Ok(failure.await??) }).await
    })
}
