//! The plugin's Prometheus metrics. None names a tenant.

use std::sync::Arc;

use imex::Status;
use process::Fatal;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use super::context::Context;
use crate::metrics::{Metrics, gauge, labels};

pub async fn serve(context: &Arc<Context>, calls: &Arc<Metrics>) -> Result<(), Fatal> {
    let Some((endpoint, path)) = &context.settings.metrics else { return Ok(()) };
    let (context, calls) = (context.clone(), calls.clone());
    let register = move |registry: &mut Registry| {
        calls.register_calls(registry);
        register_state(&context, registry);
    };
    process::http::serve_metrics(*endpoint, path, register).await
}

fn register_state(context: &Context, registry: &mut Registry) {
    let (imex, claims) = (&context.settings.imex, &context.settings.claims);
    let report = imex.node_report.read().ok().flatten();
    let of_node = |report: model::domains::NodeReport| {
        (labels([("clique", report.clique.as_deref().unwrap_or_default())]), report.problem.is_none().into())
    };
    gauge(registry, "imex_ready", "1 if a pod of a ComputeDomain can start on the node", report.map(of_node));
    let count = claims.uids().ok().and_then(|uids| uids.len().try_into().ok());
    gauge(
        registry,
        "compute_domain_claims",
        "Claims for ComputeDomains that are prepared",
        count.map(|count| (Vec::new(), count)),
    );
    if let Ok(Status::Supervised(_, report)) = imex.status() {
        let help = "How often nvidia-imex has ended unasked, or has failed to start";
        registry.register("imex_daemon_failures", help, ConstCounter::new(report.failures));
    }
}
