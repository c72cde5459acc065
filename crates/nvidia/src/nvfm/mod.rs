//! Fabric Manager's partitions, through its client library `libnvfm`.
//!
//! The library can hang or crash, so [`answer`] is for a child process that makes one call and exits.

mod abi;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::abi::answer;
use crate::types::PciAddress;

/// One call, and where to make it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    /// The path of `libnvfm`.
    pub library: PathBuf,
    /// Where Fabric Manager listens.
    pub endpoint: Endpoint,
    /// What to ask.
    pub request: Request,
}

/// Where Fabric Manager listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Endpoint {
    /// A Unix socket.
    Socket(PathBuf),
    /// An IP address, perhaps with a port.
    Tcp(String),
}

/// Only `List` is answered with partitions.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Lists the supported partitions.
    List,
    /// Trains the NVLinks of the partition with this ID.
    Activate(u32),
    /// Takes them down.
    Deactivate(u32),
    /// Tells a Fabric Manager that has restarted which partitions are active.
    SetActivated(Vec<u32>),
}

/// A set of GPUs that the NVSwitches can join, and keep apart from all others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FabricPartition {
    /// Fabric Manager's ID for the partition.
    pub id: u32,
    /// Whether it is active.
    pub is_active: bool,
    /// Each GPU's module ID. Only before Hopper does Fabric Manager tell the address too.
    pub gpus: Vec<(u32, Option<PciAddress>)>,
}

/// Why a call has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// Fabric Manager has no partitions to manage.
    #[error("Fabric Manager does not have FABRIC_MODE=1")]
    NotSupported,
    /// Fabric Manager is starting, or waits for [`Request::SetActivated`].
    #[error("Fabric Manager is still starting")]
    NotConfigured,
    /// Any other failure.
    #[error("{0}")]
    Failed(String),
}
