//! Flags that say where Fabric Manager listens.

use std::path::PathBuf;

use clap::Args;
use nvidia::nvfm::Endpoint;

#[derive(Args, Debug)]
pub struct FabricManagerOptions {
    /// Reach Fabric Manager over TCP instead of its socket. An empty value means 127.0.0.1
    #[arg(long, env = "NVIDIA_FABRICMANAGER_ADDRESS", value_name = "IP[:PORT]")]
    fabric_manager_address: Option<String>,
    /// Fabric Manager's socket, as this process sees it [default: run/nvidia-fabricmanager/socket in the driver's root]
    #[arg(long, env = "NVIDIA_FABRICMANAGER_UNIX_SOCKET", value_name = "FILE")]
    fabric_manager_socket: Option<String>,
}

impl FabricManagerOptions {
    pub fn endpoint(&self) -> Option<Endpoint> {
        match (self.fabric_manager_address.as_deref().map(str::trim), self.fabric_manager_socket.as_deref()) {
            (Some(""), _) => Some(Endpoint::Tcp("127.0.0.1".into())),
            (Some(address), _) => Some(Endpoint::Tcp(address.into())),
            (None, None | Some("")) => None,
            (None, Some(path)) => Some(Endpoint::Socket(PathBuf::from(path))),
        }
    }
}
