//! Connects a container to its MPS daemon. CUDA finds the daemon's shared memory only as `/dev/shm`.

use std::io;
use std::path::Path;

use crate::arguments::Mps;
use crate::bind::bind;
use crate::error::Error;
use crate::names::STAGING;
use crate::namespaces;
use crate::oci::{Mount, State};
use crate::report::Reporter;
use crate::warnings::Warnings;

const SHARED_MEMORY: &str = "/dev/shm";
/// The length of a CRI sandbox ID, in hexadecimal digits.
const SANDBOX_ID_LENGTH: usize = 64;

pub(crate) fn run(reporter: &mut Reporter, warnings: &mut Warnings) -> Result<(), Error> {
    let state = State::read(io::stdin().lock())?;
    // The OCI config is required here, to tell the engine's /dev/shm from a pod's volume.
    let (config, (root, _), pid) = (state.config()?, state.container(warnings)?, state.pid()?);
    reporter.add_termination_log(&config.mounts);
    let has_host_ipc = namespaces::other_than_ours(pid, "ipc").map_err(Error::Namespaces)?.is_none();
    let rootfs = namespaces::enter(pid, &root, &config)?;

    let daemons =
        rootfs.root.resolve(format!("{STAGING}/mps")).and_then(|all| all.list()).unwrap_or_default();
    // Count only real mounts: the image, or an earlier run on the same root filesystem, may have left such
    // directories.
    let mounted = |daemon: &String| {
        let [pipe, shm] = Mps::staged(daemon).map(|path| rootfs.root.resolve(path).ok());
        pipe.filter(|pipe| !rootfs.is_image(pipe)).zip(shm)
    };
    let staged = Vec::from_iter(daemons.iter().filter_map(mounted));
    let (pipe, shm) = match &staged[..] {
        [] => return Ok(()),
        [only] => only,
        several => {
            return Err(Error::Mps(format!(
                "its claims have {} daemons, and a container can use only one. Give it one MPS claim with one config",
                several.len()
            )));
        }
    };

    let needs = |place: &str, cause: io::Error| {
        Error::Mps(format!(
            "it needs {place} for its daemon, but {cause}. Remove that mount, or use time-slicing"
        ))
    };
    let pipes = Path::new(Mps::PIPE_DIRECTORY);
    if config.mounts.iter().any(|mount| mount.destination.starts_with(pipes)) {
        return Err(needs(Mps::PIPE_DIRECTORY, io::Error::other("the pod mounts a volume there")));
    }
    bind(&rootfs, pipe, pipes, |_| false).map_err(|cause| needs(Mps::PIPE_DIRECTORY, cause))?;
    bind(&rootfs, shm, SHARED_MEMORY.as_ref(), |mount| is_the_engines_shm(mount, has_host_ipc))
        .map_err(|cause| needs(SHARED_MEMORY, cause))
}

/// Whether this is the `/dev/shm` that the engine gives every container: a new tmpfs, the sandbox's, or with
/// `hostIPC` the host's.
fn is_the_engines_shm(mount: &Mount, has_host_ipc: bool) -> bool {
    let is_sandbox_id =
        |name: &str| name.len() == SANDBOX_ID_LENGTH && name.bytes().all(|b| b.is_ascii_hexdigit());
    let mut last_names = mount.source.iter().rev().take(3).filter_map(|name| name.to_str());
    mount.is_new_tmpfs()
        || has_host_ipc && mount.source == Path::new(SHARED_MEMORY)
        || mount.source.ends_with("shm") && last_names.any(is_sandbox_id)
}
