//! During maintenance, reports the claims and processes that keep the kernel module from being unloaded.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use model::LogOnce;
use node::NodeState;
use node::gpu_processes::users_of_the_driver;
use prepare::Context;
use process::Fatal;
use tokio::sync::watch;

/// The time between reports. The plugin's own health monitor ends before the first, so it is not listed as a holder.
const INTERVAL: Duration = Duration::from_secs(5);
/// The most claims, and the most processes, to report by name, since each one is an Event.
const MAX_NAMED: usize = 20;

pub async fn run(mut states: watch::Receiver<NodeState>, context: Arc<Context>) -> Result<Infallible, Fatal> {
    let is_in_maintenance = |state: &NodeState| matches!(state, NodeState::Maintenance(_));
    loop {
        if let NodeState::Maintenance(cause) = &*states.wait_for(is_in_maintenance).await? {
            context.events.note("Maintenance", &format!("the GPUs are withdrawn: {cause}"));
        }
        let mut unreported = LogOnce::default();
        while tokio::time::timeout(INTERVAL, states.wait_for(|state| !is_in_maintenance(state)))
            .await
            .is_err()
        {
            let shared = context.clone();
            let holders = tokio::task::spawn_blocking(move || holders(&shared)).await?;
            let holders =
                holders.unwrap_or_else(|cause| vec![format!("cannot tell what holds the driver: {cause}")]);
            let none = holders.is_empty().then(|| "nothing holds the driver any more".into());
            for holder in unreported.new_messages(holders.into_iter().chain(none).collect()) {
                context.events.note("DriverHolder", holder);
            }
        }
        context.events.note("Maintenance", "the maintenance has ended");
    }
}

fn holders(context: &Context) -> Result<Vec<String>, Fatal> {
    let uids = BTreeSet::from_iter(context.store.claims.uids()?);
    let uids = uids.into_iter().filter(|uid| !context.store.pending_releases.contains(uid));
    let title = |uid: String| {
        context
            .store
            .claims
            .read(&uid)
            .map_or(Some(format!("with UID {uid}")), |record| Some(record?.title()))
    };
    let claims = uids.filter_map(title).map(|title| format!("claim {title} is still prepared"));
    let claims = first_few(claims, "claims are still prepared");
    let processes = users_of_the_driver(&context.containers)?;
    let processes = processes.iter().map(|process| format!("{process} has the driver open"));
    Ok([first_few(processes, "processes have the driver open"), claims].concat())
}

fn first_few(mut messages: impl Iterator<Item = String>, about_the_rest: &str) -> Vec<String> {
    let mut listed = Vec::from_iter(messages.by_ref().take(MAX_NAMED));
    listed.extend(
        Some(messages.count()).filter(|rest| *rest > 0).map(|rest| format!("{rest} more {about_the_rest}")),
    );
    listed
}
