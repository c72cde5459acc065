//! Flags for metrics.

use std::path::PathBuf;

use clap::Args;
use plugin::MetricsSettings;

use crate::cli::endpoint::{Endpoint, HttpOptions};

#[derive(Args, Clone, Debug)]
pub struct MetricsOptions {
    #[command(flatten)]
    http: HttpOptions,
    /// Where to serve them over TLS, with the tenants' names for a token that may get nodes/metrics
    #[arg(long, env = "HTTPS_ENDPOINT", default_value = "", value_name = "ADDRESS")]
    https_endpoint: Endpoint,
    /// Holds tls.crt and tls.key for that port [default: a self-signed certificate]
    #[arg(long, env = "METRICS_TLS_DIRECTORY", value_name = "DIR")]
    metrics_tls_directory: Option<PathBuf>,
    /// Seconds without work after which a claim's status calls its device idle
    #[arg(long, env = "IDLE_TIME", default_value_t = 600, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=604_800))]
    pub idle_time: u64,
    /// Show the names of namespaces, claims and pods to any caller
    #[arg(long, env = "ANONYMOUS_TENANT_LABELS")]
    anonymous_tenant_labels: bool,
}

impl From<MetricsOptions> for MetricsSettings {
    fn from(flags: MetricsOptions) -> Self {
        Self {
            http: flags.http.http_endpoint.0,
            https: flags.https_endpoint.0,
            path: flags.http.metrics_path,
            tls_directory: flags.metrics_tls_directory,
            shows_tenants_to_anyone: flags.anonymous_tenant_labels,
        }
    }
}
