//! `gpu-dra status`: the cluster's GPUs, from its slices, claims and classes alone.
//!
//! The claims are read first. They say which attributes matter, so each slice can shrink as it arrives.

mod claims;
mod cluster;
mod counters;
mod device;
mod fetch;
mod gpus;
mod pending;
mod render;
mod report;
mod request;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use self::report::Report;
use super::text::{self, printable};
use super::{Output, print, warn};
use crate::Fatal;

#[derive(clap::Args)]
pub struct Options {
    /// A kubeconfig file [default: $KUBECONFIG, else ~/.kube/config, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Show only this node, and why pending claims don't fit on it
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Show only this namespace's claims. What others hold still counts as held
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// How the status is written
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Output,
}

pub fn run(options: &Options) -> Result<(), Fatal> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (claims, cluster) = runtime.block_on(fetch::snapshot(options)).map_err(|cause| printable(&cause))?;
    let report = Report::new(&claims, &cluster, options.node.as_deref(), options.namespace.as_deref());
    match options.output {
        Output::Json => print(&text::json(&report)?),
        Output::Text => {
            warn(report.warnings.iter().map(|warning| printable(warning)));
            print(&render::tables(&report))
        }
    }
}
