//! Scans the node for its NVIDIA driver and its fabric, on a dedicated thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use model::LogOnce;
use model::overrides::NodeOverrides;
use node::{NodeSnapshot, NodeState, Scan, Scanner};
use nvidia::Fabric;
use process::{Fatal, supervisor};
use tokio::sync::watch;

use super::context::Context;

const POLL: Duration = Duration::from_secs(2);
/// How long a scan stands if no file changes: one that found trouble, one of a ready fabric, and one without a fabric.
const RETRY: Duration = Duration::from_secs(10);
const FABRIC_TRUST: Duration = Duration::from_secs(30);
const LONGEST_LIFE: Duration = Duration::from_secs(3600);
/// How long to wait for the Node, whose annotations may forbid opening some GPUs.
const FIRST_READ_LIMIT: Duration = Duration::from_secs(3);

pub async fn start(context: Arc<Context>, states: watch::Sender<NodeState>) -> Result<(), Fatal> {
    let settings = &context.settings;
    let nvml = settings.host.nvml().locking_in(settings.gpu_store.locks.directory.clone());
    let scanner = Scanner::new(&settings.host, &settings.volume_root, nvml)?;
    let mut metadata = context.own_node.metadata.clone();
    let _ = tokio::time::timeout(FIRST_READ_LIMIT, metadata.wait_for(Option::is_some)).await;
    supervisor::spawn_thread("the scan loop", move || run(&context, scanner, &states))?;
    Ok(())
}

fn run(context: &Context, mut scanner: Scanner, states: &watch::Sender<NodeState>) {
    let overrides = || {
        let metadata = context.own_node.metadata.borrow().clone();
        metadata.map_or_else(
            || crate::overrides::stored(&context.settings.gpu_store),
            |own| NodeOverrides::of(&own),
        )
    };
    let mut logged = LogOnce::default();
    loop {
        let followed = overrides();
        if let Some(cause) = &followed.maintenance {
            states.send_replace(NodeState::Maintenance(format!("it is in maintenance, by {cause}")));
            std::thread::sleep(POLL);
            continue;
        }
        scanner.exclude(&followed.excluded);
        let (Scan { node, mut warnings, freshness }, scanned_at) = (scanner.scan(), Instant::now());
        let life = match node.as_ref().map(NodeSnapshot::fabric) {
            Ok(Fabric::Ready(_)) => FABRIC_TRUST,
            Ok(Fabric::Absent)
                if node.iter().flat_map(|node| &node.inventory.gpus).any(|gpu| gpu.has_fabric) =>
            {
                10 * FABRIC_TRUST
            }
            Ok(Fabric::Absent) if node.as_ref().is_ok_and(shows_all_gpus) => LONGEST_LIFE,
            _ => RETRY,
        };
        warnings.extend(node.as_ref().err().map(ToString::to_string));
        logged.new_messages(warnings).for_each(|warning| tracing::info!("{warning}"));
        states.send_replace(match node {
            // A GPU that does not answer may be the one that is on a fabric.
            Ok(node) if node.inventory.gpus.is_empty() => {
                NodeState::Unavailable("NVML shows no usable GPU".into())
            }
            Ok(node) => NodeState::Ready(Arc::new(node)),
            Err(cause) => NodeState::Unavailable(cause.to_string()),
        });
        std::thread::sleep(POLL);
        while scanned_at.elapsed() < life
            && scanner.is_fresh(&freshness)
            && overrides() == followed
            && !context.is_scan_stale.swap(false, Ordering::Relaxed)
        {
            std::thread::sleep(POLL);
        }
    }
}

fn shows_all_gpus(node: &NodeSnapshot) -> bool {
    !node.inventory.lacks_devices && !node.inventory.gpus.is_empty()
}
