//! Opens a TCP port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use process::Fatal;
use tokio::net::TcpListener;

/// Without an address, listens on both IPv6 and IPv4, or only on IPv4 if the kernel has no IPv6.
pub async fn listen(what: &str, address: Option<IpAddr>, port: u16) -> Result<TcpListener, Fatal> {
    let any = vec![IpAddr::V6(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let addresses: Vec<_> =
        address.map_or(any, |one| vec![one]).into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
    let listener = TcpListener::bind(&addresses[..])
        .await
        .map_err(|cause| format!("cannot listen on port {port}: {cause}"))?;
    tracing::info!(port = listener.local_addr()?.port(), "serving {what}");
    Ok(listener)
}
