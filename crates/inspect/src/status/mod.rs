//! `gpu-dra status`: the cluster's GPUs, from its slices, claims and classes alone.
//!
//! The claims are read first. They determine which attributes matter, so each slice can be compacted as it arrives.

mod claims;
mod cluster;
mod counters;
mod device;
mod fetch;
mod gpus;
mod pending;
mod query;
mod render;
mod report;
mod request;
#[cfg(test)]
mod tests;

use process::Fatal;
use process::output::{Output, print, warn};

pub use self::query::Query;
use self::report::Report;
use super::text::{self, printable};

pub fn run(query: &Query, output: Output) -> Result<(), Fatal> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (claims, cluster) = runtime.block_on(fetch::snapshot(query)).map_err(|cause| printable(&cause))?;
    let report = Report::new(&claims, &cluster, query.node.as_deref(), query.namespace.as_deref());
    match output {
        Output::Json => print(&text::json(&report)?),
        Output::Text => {
            warn(report.warnings.iter().map(|warning| printable(warning)));
            print(&render::tables(&report))
        }
    }
}
