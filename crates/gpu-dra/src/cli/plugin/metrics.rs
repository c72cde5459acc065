//! Flags for metrics.

use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use plugin::MetricsSettings;

#[derive(Args, Clone, Debug)]
pub struct MetricsOptions {
    /// Where to serve metrics, as in :8080 or 127.0.0.1:8080; empty for nowhere
    #[arg(long, env = "HTTP_ENDPOINT", default_value = "", value_name = "ADDRESS")]
    http_endpoint: Endpoint,
    /// Where to serve them over TLS, with the tenants' names for a token that may get nodes/metrics
    #[arg(long, env = "HTTPS_ENDPOINT", default_value = "", value_name = "ADDRESS")]
    https_endpoint: Endpoint,
    /// The metrics' path
    #[arg(long, env = "METRICS_PATH", default_value = "/metrics", value_name = "PATH")]
    metrics_path: String,
    /// Holds tls.crt and tls.key for that port [default: a self-signed certificate]
    #[arg(long, env = "METRICS_TLS_DIRECTORY", value_name = "DIR")]
    metrics_tls_directory: Option<PathBuf>,
    /// Show the names of namespaces, claims and pods to any caller
    #[arg(long, env = "ANONYMOUS_TENANT_LABELS")]
    anonymous_tenant_labels: bool,
}

impl From<MetricsOptions> for MetricsSettings {
    fn from(flags: MetricsOptions) -> Self {
        Self {
            http: flags.http_endpoint.0,
            https: flags.https_endpoint.0,
            path: flags.metrics_path,
            tls_directory: flags.metrics_tls_directory,
            shows_tenants_to_anyone: flags.anonymous_tenant_labels,
        }
    }
}

/// The address and port to listen on, or `None` for no endpoint. Without an address, all interfaces are used.
#[derive(Clone, Copy, Debug)]
struct Endpoint(Option<(Option<IpAddr>, u16)>);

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
