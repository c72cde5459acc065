//! Runs an operation on an idle GPU: withdraw the GPU, wait until the slices are updated, lock it, check for holders,
//! act, verify, and publish it again.
//!
//! The `pool` module does the withdrawing, verifying and publishing: it omits each GPU for which an operation is due.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kubelet_plugin::{NodeMetadata, Pool};
use model::LogOnce;
use model::devices::{gpu_name, is_on};
use node::{NodeSnapshot, NodeState};
use nvidia::Gpu;
use prepare::Context;
use process::Fatal;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::operation::{Holder, LockedGpu, Operation};

const POLL: Duration = Duration::from_millis(500);
/// The pause after a first try, for an operation without a settle time.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
/// A try may list all of the cluster's claims, so the pause between tries grows, up to this multiple of the first.
const LONGEST_PAUSE: u32 = 6;

/// The retry state of a GPU that is no longer in the published ResourceSlices.
struct Withdrawn {
    next_try: Instant,
    tries: u32,
    obstacle: Option<String>,
}

/// `replanned` tells when [`Operation::is_due`] may have changed without a new scan or a change of the Node.
pub async fn run(
    operation: Arc<dyn Operation>,
    context: Arc<Context>,
    published: watch::Receiver<Option<Pool>>,
    mut replanned: watch::Receiver<()>,
) -> Result<Infallible, Fatal> {
    let (mut states, mut metadata) = (context.states.clone(), context.own_node.metadata.clone());
    let is_withdrawn = |gpu: &Gpu| {
        published
            .borrow()
            .as_ref()
            .is_some_and(|pool| !pool.all_devices().any(|device| is_on(&device.name, gpu)))
    };
    let (settle_time, pause) =
        (operation.settle_time().unwrap_or_default(), operation.settle_time().unwrap_or(FIRST_PAUSE));
    let (mut withdrawn, mut reported) = (HashMap::<String, Withdrawn>::new(), LogOnce::default());
    loop {
        let (state, latest) = (states.borrow_and_update().clone(), metadata.borrow_and_update().clone());
        let mut has_work = false;
        if let (NodeState::Ready(node), Some(latest)) = (state, latest) {
            let mut reports = operation.reports(&node.inventory.gpus, &latest);
            let due = node.known_gpus().filter(|gpu| operation.is_due(gpu, &latest));
            let mut due = Vec::from_iter(due.filter_map(|gpu| Some((gpu, operation.peers(gpu)?))));
            has_work = !due.is_empty();
            due.retain(|(gpu, peers)| {
                is_withdrawn(gpu) && peers.iter().all(|peer| node.known_gpu(peer).is_some_and(is_withdrawn))
            });
            withdrawn.retain(|uuid, _| due.iter().any(|(gpu, _)| gpu.uuid == *uuid));
            // The GPUs whose try is due at the beginning of this round share one list of the cluster's claims.
            let (begun, mut allocated) =
                (Instant::now(), operation.settle_time().is_none().then_some(Ok(Vec::new())));
            for (gpu, peers) in due.into_iter().filter(|(gpu, _)| is_withdrawn(gpu)) {
                let first_try = || Withdrawn { next_try: begun + settle_time, tries: 0, obstacle: None };
                let waiting = withdrawn.entry(gpu.uuid.clone()).or_insert_with(first_try);
                if begun >= waiting.next_try {
                    let allocated = match &allocated {
                        Some(listed) => listed,
                        None => allocated.insert(list_allocated(&context).await),
                    };
                    let attempt = Attempt {
                        operation: operation.clone(),
                        context: context.clone(),
                        node: node.clone(),
                        metadata: latest.clone(),
                    };
                    let (own, allocated) = (gpu.clone(), allocated.clone());
                    let outcome = spawn_blocking(move || attempt.on(&own, &peers, allocated?)).await?;
                    let (name, done) = (gpu_name(gpu), operation.outcome());
                    waiting.obstacle = outcome
                        .err()
                        .map(|cause| format!("{name} is withdrawn, but not yet {done}: {cause}"));
                    waiting.tries += 1;
                    waiting.next_try = Instant::now() + pause * waiting.tries.min(LONGEST_PAUSE);
                }
                reports.extend(waiting.obstacle.clone());
            }
            reported.new_messages(reports).for_each(|report| context.events.warn(operation.reason(), report));
        } else {
            withdrawn.clear();
        }
        tokio::select! {
            changed = states.changed() => changed?,
            changed = metadata.changed() => changed?,
            changed = replanned.changed() => changed?,
            () = tokio::time::sleep(POLL), if has_work => {}
        }
    }
}

async fn list_allocated(context: &Context) -> Result<Vec<Holder>, String> {
    let listed = context.claims.allocated_in(context.store.driver.0, &context.node_name).await;
    let listed = listed.map_err(|cause| format!("cannot list the claims: {cause}"))?;
    Ok(listed
        .into_iter()
        .map(|(device, claim)| Holder { device, claim, is_on_demand: false, is_released: false })
        .collect())
}

struct Attempt {
    operation: Arc<dyn Operation>,
    context: Arc<Context>,
    node: Arc<NodeSnapshot>,
    metadata: NodeMetadata,
}

impl Attempt {
    /// Tries the operation on one GPU. `holders` lists all of the node's allocated devices.
    fn on(&self, gpu: &Gpu, peers: &[String], mut holders: Vec<Holder>) -> Result<(), Fatal> {
        let Self { operation, context, node, metadata } = self;
        let peers = Vec::from_iter(peers.iter().filter_map(|peer| node.known_gpu(peer)));
        // In the order in which they are locked.
        let all = BTreeMap::from_iter(peers.iter().copied().chain([gpu]).map(|gpu| (&gpu.uuid, gpu)));
        let (store, device_plugins) = (&context.store, context.find_device_plugins());
        if let Some(conflict) = all.values().find_map(|gpu| device_plugins.conflict(*gpu)) {
            return Err(conflict.into());
        }
        let _locks = all.keys().map(|uuid| store.claims.lock_gpu(uuid)).collect::<Result<Vec<_>, _>>()?;
        let bus = context.bus();
        let is_vfio_of = |device: &str, gpu: &Gpu| bus.gpu(&gpu.uuid).is_some_and(|own| own.name == device);
        holders.retain(|holder| {
            all.values().any(|gpu| is_on(&holder.device, gpu) || is_vfio_of(&holder.device, gpu))
        });
        // A claim that was deleted by force may still have containers.
        for uuid in all.keys() {
            for record in store.claims.records_on(uuid)? {
                holders.extend(record.owned().filter(|device| device.uuid == **uuid).map(|device| Holder {
                    device: device.name.clone(),
                    claim: format!("{}/{}", record.namespace, record.name),
                    is_on_demand: device.on_demand().is_some(),
                    is_released: store.pending_releases.contains(&record.uid),
                }));
            }
        }
        operation.act(&LockedGpu { gpu, peers, holders, node, metadata, store, events: &context.events })
    }
}
