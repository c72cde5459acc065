//! Runs an operation on an idle GPU: withdraw the GPU, wait until the slices are updated, lock it, check for holders,
//! act, verify, and publish it again.
//!
//! The `pool` module does the withdrawing, verifying and publishing: it omits each GPU for which an operation is due.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kubelet_plugin::{NodeMetadata, Pool};
use model::LogOnce;
use model::devices::{gpu_name, is_on};
use node::{NodeSnapshot, NodeState};
use nvidia::{Gpu, MigEditor};
use prepare::Context;
use process::Fatal;
use tokio::sync::watch;

use super::operation::{Holder, LockedGpu, Operation};

const POLL: Duration = Duration::from_millis(500);
/// Each try lists all of the cluster's claims, so the pause between tries grows, up to this multiple of `settle_time`.
const LONGEST_PAUSE: u32 = 6;

/// The retry state of a GPU that is no longer in the published ResourceSlices.
struct Withdrawn {
    next_try: Instant,
    tries: u32,
    obstacle: Option<String>,
}

/// Waits `settle_time` after a GPU's withdrawal before the first try, so that the scheduler's last allocations arrive.
pub async fn run(
    operation: Arc<dyn Operation>,
    context: Arc<Context>,
    published: watch::Receiver<Option<Pool>>,
    settle_time: Duration,
) -> Result<Infallible, Fatal> {
    let (mut states, mut metadata) = (context.states.clone(), context.own_node.metadata.clone());
    let is_withdrawn = |gpu: &&Gpu| {
        published
            .borrow()
            .as_ref()
            .is_some_and(|pool| !pool.all_devices().any(|device| is_on(&device.name, gpu)))
    };
    let (mut withdrawn, mut reported) = (HashMap::<String, Withdrawn>::new(), LogOnce::default());
    loop {
        let (state, latest) = (states.borrow_and_update().clone(), metadata.borrow_and_update().clone());
        let mut has_work = false;
        if let (NodeState::Ready(node), Some(latest)) = (state, latest) {
            let mut reports = operation.reports(&node.inventory.gpus, &latest);
            let mut due =
                Vec::from_iter(node.inventory.gpus.iter().filter(|gpu| operation.is_due(gpu, &latest)));
            has_work = !due.is_empty();
            due.retain(is_withdrawn);
            withdrawn.retain(|uuid, _| due.iter().any(|gpu| gpu.uuid == *uuid));
            // The GPUs whose try is due at the beginning of this round share one list of the cluster's claims.
            let (begun, mut allocated) = (Instant::now(), None);
            for gpu in due.into_iter().filter(is_withdrawn) {
                let first_try =
                    || Withdrawn { next_try: Instant::now() + settle_time, tries: 0, obstacle: None };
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
                    let outcome = tokio::task::spawn_blocking(move || attempt.on(&own, allocated?)).await?;
                    let (name, done) = (gpu_name(gpu), operation.outcome());
                    waiting.obstacle = outcome
                        .err()
                        .map(|cause| format!("{name} is withdrawn, but not yet {done}: {cause}"));
                    waiting.tries += 1;
                    waiting.next_try = Instant::now() + settle_time * waiting.tries.min(LONGEST_PAUSE);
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
            () = tokio::time::sleep(POLL), if has_work => {}
        }
    }
}

async fn list_allocated(context: &Context) -> Result<Vec<Holder>, String> {
    let listed = context.claims.allocated_in(context.store.driver.0, &context.node_name).await;
    let listed = listed.map_err(|cause| format!("cannot list the claims: {cause}"))?;
    Ok(listed.into_iter().map(|(device, claim)| Holder { device, claim }).collect())
}

struct Attempt {
    operation: Arc<dyn Operation>,
    context: Arc<Context>,
    node: Arc<NodeSnapshot>,
    metadata: NodeMetadata,
}

impl Attempt {
    /// Tries the operation on one GPU. `holders` lists all of the node's allocated devices.
    fn on(&self, gpu: &Gpu, mut holders: Vec<Holder>) -> Result<(), Fatal> {
        let Self { operation, context, node, metadata } = self;
        if let Some(conflict) = context.device_plugins.as_ref().and_then(|finder| finder.find().conflict(gpu))
        {
            return Err(conflict.into());
        }
        let (store, _lock) = (&context.store, context.store.claims.lock_gpu(&gpu.uuid)?);
        holders.retain(|holder| is_on(&holder.device, gpu));
        // A claim that was deleted by force may still have containers.
        for record in store.claims.records_on(&gpu.uuid)? {
            let claim = format!("{}/{}", record.namespace, record.name);
            for device in record.owned().filter(|device| device.uuid == gpu.uuid) {
                if device.on_demand().is_some() {
                    return Err(format!("claim {claim} has {}, on demand", device.name).into());
                }
                holders.push(Holder { device: device.name.clone(), claim: claim.clone() });
            }
        }

        let library = node.library();
        let editor = MigEditor::new(&node.nvml, &library, &gpu.uuid);
        let mut locked = LockedGpu { gpu, holders, editor, mig: None, node, metadata, store };
        if let Some(Holder { device, claim }) = operation.obstacle(&mut locked)? {
            return Err(format!("claim {claim} has {device}").into());
        }
        if locked.editor.is_busy()? {
            return Err("a process is running on it".into());
        }
        let acted = operation.act(&mut locked);
        // Trigger a rescan, even after a change that failed halfway.
        store.changes.note();
        acted.inspect(|()| tracing::info!("{} has been {}", gpu_name(gpu), operation.outcome()))
    }
}
