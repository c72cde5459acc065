//! Removes what the plugin has left on a node. An uninstall runs it in the plugin's place.

use std::collections::BTreeMap;
use std::time::Duration;

use kubelet_plugin::OwnNode;
use model::DriverName;
use model::domains::NodeReport;
use node::specs::domains::GoClaims;
use process::Fatal;
use serde_json::json;
use store::DomainClaims;
use tokio::time::{Instant, sleep};

use super::settings::Settings;
use crate::clean_up::{remove, run_and_report};

const STOP_LIMIT: Duration = Duration::from_secs(40);

pub fn clean_node(settings: &Settings) -> Result<(), Fatal> {
    run_and_report(clean(settings))
}

/// Returns a message if something had to stay, with the reason.
async fn clean(settings: &Settings) -> Result<Option<String>, Fatal> {
    let Settings { claims, gpu_store, imex, volume_root, .. } = settings;
    // The kubelet restarts this command until the pod is deleted.
    if DomainClaims::ENTRIES.iter().all(|name| !claims.directory.join(name).exists()) {
        return Ok(None);
    }
    claims.create()?;
    let _no_plugin = claims.locks.ownership().await?;
    let client = process::cluster::connect(settings.kubeconfig.as_deref()).await?;
    let own_node = OwnNode::watch(&client, DriverName::COMPUTE_DOMAIN.0, &settings.node_name);
    own_node.patch_metadata(json!({"annotations": {NodeReport::ANNOTATION: null}})).await?;
    if settings.labels_clique {
        own_node.set_labels(&BTreeMap::new()).await?;
    }
    let go_claims = if claims.is_serving() { GoClaims(&settings.specs).uids()?.len() } else { 0 };
    if let held @ 1.. = claims.uids()?.len() + go_claims {
        return Ok(Some(format!("{held} claims for ComputeDomains are still prepared, so their files stay")));
    }
    let deadline = Instant::now() + STOP_LIMIT;
    while imex.is_supervised()? {
        if Instant::now() >= deadline {
            return Err("the IMEX pod is still running".into());
        }
        sleep(Duration::from_millis(100)).await;
    }
    remove(&imex.path)?;
    // Without the GPU plugin, nothing else removes what the scans have made.
    if !gpu_store.directory.join("claims").exists() {
        let made = [
            volume_root.join(node::VOLUMES),
            volume_root.join(node::HOOK_FILE),
            gpu_store.locks.directory.clone(),
        ];
        made.iter().try_for_each(|path| remove(path))?;
    }
    DomainClaims::ENTRIES.iter().try_for_each(|name| remove(&claims.directory.join(name)))?;
    Ok(None)
}
