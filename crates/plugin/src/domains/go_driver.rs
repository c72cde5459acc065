//! Takes the node's ComputeDomains over from the Go driver.
//!
//! A running job can't move to another daemon. So the Go driver's daemon pod stays until the node's last job has ended.

use std::fs;
use std::time::Duration;

use model::domains::names::{DOMAIN_KEY, SERVING};
use model::domains::{Serving, Shared};
use process::Fatal;
use process::cluster::mirror;
use serde_json::json;
use tokio::sync::watch;

use super::context::Context;

const POLL: Duration = Duration::from_secs(1);
/// The Go driver's files in the plugin's directory.
const FILES: [&str; 4] = ["checkpoint.json", "domains", "nvidia-cdi-hook", "pu.lock"];

/// Returns once neither the Go driver's controller nor its plugin on this node runs. `standby` is true meanwhile.
pub async fn wait_until_it_has_stopped(
    context: &Context,
    standby: &watch::Sender<bool>,
) -> Result<(), Fatal> {
    let (settings, claims) = (&context.settings, &context.settings.claims);
    let is_running =
        || !node::host::sockets::go_driver(&claims.directory).is_ok_and(|socket| socket.is_none());
    // A node that has been served before needs no API server to go on.
    if is_running() || !claims.is_serving() {
        claims.set_serving(false)?;
        tracing::info!("waiting until the controller says that no other driver serves ComputeDomains");
        let serving = mirror(context.config_maps(), &format!("metadata.name={SERVING}"), |map| {
            Serving::from_config_map(&map)
        });
        let is_enough = |serving: &Serving| serving.domains || settings.tickets == 0;
        standby.send_replace(true);
        while is_running() || !serving.borrow().iter().flat_map(|found| found.values()).any(is_enough) {
            tokio::time::sleep(POLL).await;
        }
        standby.send_replace(false);
        claims.set_serving(settings.tickets > 0)?;
    }
    // The kubelet would retry the Go driver's stale socket forever.
    let _ = fs::remove_file(
        settings.registry_directory.join(format!("{}-reg.sock", model::DriverName::COMPUTE_DOMAIN)),
    );
    Ok(())
}

/// Sends the Go driver's daemon away after its last job, and then removes that driver's files. Returns whether any of
/// its claims remain.
pub async fn finish_takeover(context: &Context) -> Result<bool, Fatal> {
    let (go_claims, directory) = (context.go_claims(), &context.settings.claims.directory);
    let uids = go_claims.uids()?;
    let is_labelled =
        context.own_node.metadata.borrow().as_ref().is_some_and(|node| node.labels.contains_key(DOMAIN_KEY));
    if is_labelled && uids.iter().all(|uid| go_claims.is_daemon(uid)) {
        context.own_node.patch_metadata(json!({"labels": {DOMAIN_KEY: null}})).await?;
        context.events.note(
            "MigrationStep",
            "the Go driver's last ComputeDomain job here has ended, so its daemon stops",
        );
    }
    if uids.is_empty() && FILES.iter().any(|name| directory.join(name).exists()) {
        go_claims.remove_base_spec()?;
        FILES.iter().try_for_each(|name| crate::clean_up::remove(&directory.join(name)))?;
    }
    Ok(!uids.is_empty())
}
