//! During maintenance, reports the claims and processes that keep the kernel module from being unloaded.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use model::LogOnce;
use node::NodeState;
use node::gpu_processes::Process;
use node::host::processes;
use prepare::Context;
use process::Fatal;
use tokio::sync::watch;

/// The time between reports. The plugin's own health watch ends before the first, so it is not listed as a holder.
const INTERVAL: Duration = Duration::from_secs(5);
/// The most claims, and the most processes, to report by name, since each one is an Event.
const MAX_NAMED: usize = 20;

pub async fn run(
    mut states: watch::Receiver<NodeState>,
    context: Arc<Context>,
    host_proc: PathBuf,
) -> Result<Infallible, Fatal> {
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
            let (shared, proc) = (context.clone(), host_proc.clone());
            let holders = tokio::task::spawn_blocking(move || holders(&shared, &proc)).await?;
            let none = holders.is_empty().then(|| "nothing holds the driver any more".into());
            for holder in unreported.new_messages(holders.into_iter().chain(none).collect()) {
                context.events.note("DriverHolder", holder);
            }
        }
        context.events.note("Maintenance", "the maintenance has ended");
    }
}

fn holders(context: &Context, proc: &Path) -> Vec<String> {
    let uids = BTreeSet::from_iter(context.store.claims.uids().unwrap_or_default());
    let uids = uids.into_iter().filter(|uid| !context.store.pending_releases.contains(uid));
    let title = |uid: String| {
        context
            .store
            .claims
            .read(&uid)
            .map_or(Some(format!("with UID {uid}")), |record| Some(record?.title()))
    };
    let claims = uids.filter_map(title).map(|title| format!("claim {title} is still prepared"));
    let has_the_driver_open = |(_, process): &(u32, PathBuf)| {
        let open = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        open.filter_map(|fd| fs::read_link(fd.path()).ok())
            .any(|file| file.to_string_lossy().contains("/dev/nvidia"))
    };
    let described = |(id, _)| format!("{} has the driver open", Process::of(&context.containers, id));
    let processes = processes(proc).into_iter().flatten().filter(has_the_driver_open).map(described);
    [first_few(processes, "processes have the driver open"), first_few(claims, "claims are still prepared")]
        .concat()
}

fn first_few(mut messages: impl Iterator<Item = String>, about_the_rest: &str) -> Vec<String> {
    let mut listed = Vec::from_iter(messages.by_ref().take(MAX_NAMED));
    listed.extend(
        Some(messages.count()).filter(|rest| *rest > 0).map(|rest| format!("{rest} more {about_the_rest}")),
    );
    listed
}
