//! `gpu-dra status`: the cluster's GPUs, from its slices, claims, classes and ComputeDomains alone.
//!
//! The claims are read first. They determine which attributes matter, so each slice can be compacted as it arrives.

mod claims;
mod cluster;
mod counters;
mod device;
mod domains;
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
    let (claims, cluster, domains) =
        runtime.block_on(fetch::snapshot(query)).map_err(|cause| printable(&cause))?;
    let mut report = Report::new(&claims, &cluster, query.node.as_deref(), query.namespace.as_deref());
    match domains {
        Ok(domains) => report.compute_domains = domains,
        Err(cause) => report.warnings.push(cause),
    }
    match output {
        Output::Json => print(&text::json(&report)?),
        Output::Text => {
            warn(report.warnings.iter().map(|warning| printable(warning)));
            print(&render::tables(&report))
        }
    }
}
