//! Halts a rollout whose new pod would take the node's GPUs away.
//!
//! The DaemonSet keeps the old pod until the new one is ready, and ready means registered. So the new pod does
//! not register while it lacks a usable driver and the old one still serves GPUs.

use std::path::Path;
use std::time::Duration;

use kubelet_plugin::{Events, Publisher};
use model::LogOnce;
use node::{Host, Scanner, Unavailable};
use process::{Fatal, supervisor};
use tokio::time::Instant;

use super::health::FaultList;
use crate::overrides;
use crate::settings::Settings;

const RETRY: Duration = Duration::from_secs(3);
/// How long a halt outlasts the old pod's last sign of serving. A kubelet restart briefly wipes that pod's slices, and
/// a restart of its container briefly removes its socket.
const PEER_GRACE: Duration = Duration::from_secs(20);

/// Returns the scanner once this pod may continue. No CDI spec is changed before then.
pub async fn wait_for_a_driver(
    settings: &Settings,
    mut scanner: Scanner,
    publisher: &Publisher,
    fault_list: Option<&FaultList>,
    events: &Events,
) -> Result<Scanner, Fatal> {
    let (directory, mut reported) = (&settings.store.directory, LogOnce::default());
    let mut halted_at = None::<Instant>;
    loop {
        let peer_serves = has_a_peer(directory) && !matches!(publisher.has_devices().await, Ok(false));
        if settings.forces_rollout || !peer_serves && halted_at.is_none_or(|at| at.elapsed() > PEER_GRACE) {
            break;
        }
        let overrides = overrides::stored(&settings.store);
        let needs_no_driver =
            settings.policy.bus_features.passthrough && settings.host.kernel().has_no_gpu_for_nvml();
        if overrides.maintenance.is_some() || needs_no_driver {
            break;
        }
        scanner.exclude(&overrides.excluded);
        let (host, has_faults) =
            (settings.host.clone(), fault_list.is_some_and(FaultList::has_stored_faults));
        let scan = move || (obstacle(&host, &mut scanner, has_faults), scanner);
        let cause;
        (cause, scanner) = supervisor::spawn_thread("the rollout's scan", scan)?.await?;
        let Some(cause) = cause else { break };
        halted_at = if peer_serves { Some(Instant::now()) } else { halted_at };
        let message = format!(
            "the rollout halts here, and the earlier pod keeps serving: the new one finds no usable driver at the \
             host's {} (Helm value nvidiaDriverRoot). Correct the values, or set kubeletPlugin.forceRollout. {cause}",
            settings.host.host_driver_root.display()
        );
        reported.new_messages(vec![message]).for_each(|message| events.warn("RolloutHalted", message));
        tokio::time::sleep(RETRY).await;
    }
    Ok(scanner)
}

fn has_a_peer(directory: &Path) -> bool {
    let sockets = node::host::sockets::live_sockets(directory);
    !sockets.is_ok_and(|sockets| sockets.iter().all(|socket| !socket.ends_with("@plugin.sock")))
}

fn obstacle(host: &Host, scanner: &mut Scanner, has_faults: bool) -> Option<String> {
    // Check the driver root itself, since a saved library volume would hide a wrong root until the next driver upgrade.
    if host.search().find().is_err_and(|not_found| not_found.other_version.is_none()) {
        return Some("That directory has none of the driver's files".into());
    }
    let cause = match scanner.scan().node {
        // A faulty GPU can keep NVML from starting, and the new release may be the one that copes.
        Err(Unavailable::Nvml(..)) if has_faults => return None,
        Ok(node) if node.inventory.gpus.is_empty() && !has_faults => "NVML shows no usable GPU".into(),
        other => other.and_then(|node| node.check_has_cuda()).err()?.to_string(),
    };
    Some(format!("The cause: {cause}"))
}
