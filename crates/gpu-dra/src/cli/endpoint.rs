//! Flags for a metrics port.

use std::net::IpAddr;
use std::str::FromStr;

use clap::Args;

#[derive(Args, Clone, Debug)]
pub struct HttpOptions {
    /// Where to serve metrics, as in :8080 or 127.0.0.1:8080; empty for nowhere
    #[arg(long, env = "HTTP_ENDPOINT", default_value = "", value_name = "ADDRESS")]
    pub http_endpoint: Endpoint,
    /// The metrics' path
    #[arg(long, env = "METRICS_PATH", default_value = "/metrics", value_name = "PATH")]
    pub metrics_path: String,
}

impl HttpOptions {
    /// The address and the path, unless there is no port.
    pub fn endpoint(self) -> Option<(process::http::Endpoint, String)> {
        Some((self.http_endpoint.0?, self.metrics_path))
    }
}

/// The address and port to listen on, or `None` for no endpoint. Without an address, all interfaces are used.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint(pub Option<process::http::Endpoint>);

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let address = match host {
                "" => None,
                "localhost" => Some(IpAddr::from([127, 0, 0, 1])),
                _ => Some(host.trim_matches(['[', ']']).parse().ok()?),
            };
            Some((address, port.parse().ok()?))
        };
        let endpoint = (!text.is_empty())
            .then(|| parse().ok_or("expected a port, as in :8080, with or without an IP address"));
        endpoint.transpose().map(Self)
    }
}
