//! The errors that fail a container's start.

use std::io;
use std::path::PathBuf;

const USAGE: &str = "\
usage: gpu-dra-hook setup --volume DIR [--staged] [--bind PATH]... [--no-compat] < OCI-STATE
       gpu-dra-hook mps < OCI-STATE
       gpu-dra-hook limit-memory SOCKET CLAIM-UID DEVICE < OCI-STATE
       gpu-dra-hook refuse REASON < OCI-STATE
       gpu-dra-hook grant [--device c:MAJOR:MINOR]... < OCI-STATE";

/// Why the container must not start.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}\n{USAGE}")]
    Usage(&'static str),
    #[error("cannot read {what}: {cause}")]
    Input { what: String, cause: io::Error },
    #[error("cannot read the library volume {0}: {1}; the gpu-dra plugin rebuilds it")]
    Volume(PathBuf, io::Error),
    #[error("cannot enter the container's namespaces: {0}; use runc or crun")]
    Namespaces(io::Error),
    #[error("cannot use {0} as the container's root: {1}")]
    Rootfs(PathBuf, io::Error),
    #[error("CUDA could not load in this container: {0}")]
    Cuda(String),
    #[error("MPS could not work in this container: {0}")]
    Mps(String),
    #[error("cannot limit the container's GPU memory to its share: {0}")]
    MemoryLimit(String),
    #[error("{0}")]
    Refused(String),
    #[error("cannot grant the container its devices: {0}")]
    Grant(#[from] device_cgroup::Error),
}
