//! `status`: the cluster's GPUs, from its slices, claims, classes, Nodes and ComputeDomains.
//!
//! The claims are read first. They determine which attributes matter, so each slice can be compacted as it arrives.

mod claims;
mod cluster;
mod counters;
mod details;
mod device;
mod domains;
mod fetch;
mod gpus;
mod nodes;
mod pending;
mod query;
mod render;
mod report;
mod request;
mod tally;
#[cfg(test)]
mod tests;

use output::text::{self, printable};
use output::{Fatal, Output, print, warn};

pub use self::query::Query;
use self::report::Report;
use crate::access::Access;

pub fn run(access: &Access, query: &Query, output: Output) -> Result<(), Fatal> {
    let snapshot = access.run(async |client| fetch::snapshot(&client, query).await)?;
    let query =
        Query { namespace: snapshot.namespace.clone(), by: query.by.clone(), node: query.node.clone() };
    let report = Report::new(&snapshot, &query);
    match output {
        Output::Json => print(&text::json(&report)?),
        Output::Text => {
            warn(report.warnings.iter().map(|warning| printable(warning)));
            print(&render::tables(&report, &query))
        }
    }
}
