//! Publishes the node's state: as its devices for the scheduler, and as its report for the controller.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};
use kubelet_plugin::Pool;
use model::LogOnce;
use model::domains::NodeReport;
use node::NodeState;
use process::Fatal;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::context::Context;
use super::keeper::Keeper;

/// A problem gets an Event once it has lasted this long. A node that boots has several for a moment.
const EVENT_DELAY: Duration = Duration::from_secs(10);
/// The pause after each write of the annotation, or failure of one.
const WRITE_PAUSE: Duration = Duration::from_secs(1);

/// Runs the keeper's rounds. `lingering` has the channels of ended claims whose containers still run, once it is known.
pub async fn observe(
    context: Arc<Context>,
    mut lingering: watch::Receiver<Option<BTreeSet<u32>>>,
    reports: &watch::Sender<Option<NodeReport>>,
    pool: watch::Sender<Option<Pool>>,
) -> Result<Infallible, Fatal> {
    let (mut keeper, mut states, file) =
        (Keeper::new(context.clone()), context.states.clone(), &context.settings.imex.node_report);
    states.wait_for(|state| !matches!(state, NodeState::Unknown)).await?;
    lingering.wait_for(Option::is_some).await?;
    let annotated = || NodeReport::of(&context.own_node.metadata.borrow().as_ref()?.annotations);
    let mut last = file.read().ok().flatten().or_else(annotated);
    let (mut problem_since, mut reported) = (Instant::now(), LogOnce::default());
    loop {
        let state = states.borrow_and_update().clone();
        let mut report = last.clone().unwrap_or_default();
        report.has_go_claims = !context.go_claims().uids().is_ok_and(|uids| uids.is_empty());
        report.lingering = lingering.borrow().clone().unwrap_or_default();
        keeper.round(&state, &mut report).await;
        report.shorten();

        let tickets = if report.problem.is_none() { context.settings.tickets } else { 0 };
        let wanted = Some(Pool::new((0..tickets).map(ticket).collect()));
        // Most nodes of a cluster have no GPU, and they have nothing to say.
        if last.is_some() || report.has_go_claims || state.ready().is_some() {
            if last.as_ref().is_none_or(|last| last.problem != report.problem) {
                problem_since = Instant::now();
                tracing::info!(
                    "{}",
                    report.problem.as_deref().unwrap_or("the node is ready for ComputeDomains")
                );
            }
            let lasting = report.problem.iter().filter(|_| problem_since.elapsed() >= EVENT_DELAY);
            reported
                .new_messages(
                    lasting.map(|problem| format!("no multi-node job can start here: {problem}")).collect(),
                )
                .for_each(|message| context.events.warn("ImexNotReady", message));
            if !file.read().is_ok_and(|saved| saved.as_ref() == Some(&report)) {
                file.write(&report).unwrap_or_else(|error| tracing::warn!("{error}"));
            }
            last = Some(report);
            reports.send_if_modified(|known| std::mem::replace(known, last.clone()) != last);
            pool.send_if_modified(|known| std::mem::replace(known, wanted) != *known);
        }
        let _ = timeout(keeper.pause(), states.changed()).await;
    }
}

/// Every ticket has the attributes that the Go driver's class selects.
pub fn ticket(index: u8) -> Device {
    let attributes = [
        ("type".into(), DeviceAttribute { string: Some("channel".into()), ..Default::default() }),
        ("id".into(), DeviceAttribute { int: Some(0), ..Default::default() }),
    ];
    Device { name: format!("channel-{index}"), attributes: Some(attributes.into()), ..Default::default() }
}

/// Keeps the Node's annotation equal to the report.
pub async fn annotate(
    context: &Context,
    mut reports: watch::Receiver<Option<NodeReport>>,
) -> Result<Infallible, Fatal> {
    let (mut metadata, mut logged) = (context.own_node.metadata.clone(), LogOnce::default());
    loop {
        let (report, node) = (reports.borrow_and_update().clone(), metadata.borrow_and_update().clone());
        if let Some((report, _)) = report
            .zip(node)
            .filter(|(report, node)| NodeReport::of(&node.annotations).as_ref() != Some(report))
        {
            let patch = json!({"annotations": {NodeReport::ANNOTATION: json!(report).to_string()}});
            let failure = context.own_node.patch_metadata(patch).await.err().map(|error| error.to_string());
            logged
                .new_messages(failure.into_iter().collect())
                .for_each(|cause| tracing::warn!("cannot report to the controller: {cause}"));
            sleep(WRITE_PAUSE).await;
            continue;
        }
        tokio::select! {
            changed = reports.changed() => changed?,
            changed = metadata.changed() => changed?,
        }
    }
}
