//! Checks whether a multi-node job can start on the node.

use imex::Status;

use super::finding::{Finding, failed, note, ok, unchecked};
use crate::local::Installation;
use output::text::counted;

const FIX: &str =
    "see `kubectl logs` of this node's imex pod, and of its plugin pod's container compute-domains";

pub fn check(Installation { imex, domain_claims, .. }: &Installation) -> Vec<Finding> {
    let (report, status, claims) = match (imex.node_report.read(), imex.status(), domain_claims.uids()) {
        (Ok(None), ..) => return vec![ok("gpu-dra runs no nvidia-imex and serves no ComputeDomain here")],
        (Ok(Some(report)), Ok(status), Ok(claims)) => (report, status, claims),
        (Err(error), ..) | (_, Err(error), _) | (.., Err(error)) => return vec![unchecked(error)],
    };
    // The report is stale while no plugin runs, so the daemon's own state counts too.
    let of_daemon = status.problem().filter(|_| status != Status::Unwanted);
    let node = match (report.problem.or(of_daemon), report.clique) {
        (Some(problem), _) if report.has_go_claims => note(problem),
        (Some(problem), _) => failed(problem, FIX),
        (None, None) => {
            ok("the node has no multi-node fabric, so a claim for a ComputeDomain gets no channel")
        }
        (None, Some(clique)) => ok(format!(
            "nvidia-imex is ready in clique {clique}, with {} for ComputeDomains",
            counted(claims.len(), "claim")
        )),
    };
    let lingering = report.lingering.iter().map(|channel| {
        note(format!("a container whose claim has ended still runs, so IMEX channel {channel} is not reused"))
    });
    [node].into_iter().chain(lingering).collect()
}
