//! Follows the regular samples of the GPUs' load, whether or not anyone scrapes the metrics.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kubelet_plugin::PodRef;
use node::NodeSnapshot;
use nvidia::GpuUsage;
use prepare::Context;
use process::Fatal;
use process::supervisor::spawn_thread;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::attribution::devices_of;
use super::idle::IdleTimes;
use super::usages::Usages;

/// Each of these samples starts NVML, so they are rarer than the health monitor's.
const OWN_INTERVAL: Duration = Duration::from_secs(30);
/// The least time between two Events about one claim's share of one device.
const EVENT_INTERVAL: Duration = Duration::from_secs(300);

/// When each claim was last warned about each device.
type Warned = HashMap<(String, String), Instant>;

pub async fn follow(
    context: &Arc<Context>,
    idle: Arc<IdleTimes>,
    mut usages: Usages,
    mut samples: watch::Receiver<Vec<GpuUsage>>,
) -> Result<Infallible, Fatal> {
    let mut warned = Warned::new();
    loop {
        samples.changed().await?;
        let (sample, Some(node)) = (samples.borrow_and_update().clone(), context.states.borrow().shared())
        else {
            continue;
        };
        let (context, idle) = (context.clone(), idle.clone());
        (warned, usages) = spawn_blocking(move || {
            warned.retain(|_, at| at.elapsed() < EVENT_INTERVAL);
            idle.retain_claims(|uid| context.store.claims.has(uid));
            sample.iter().for_each(|usage| note(&context, &node, usage, &idle, &mut usages, &mut warned));
            usages.save(&context.store);
            (warned, usages)
        })
        .await?;
    }
}

fn note(
    context: &Context,
    node: &NodeSnapshot,
    usage: &GpuUsage,
    idle: &IdleTimes,
    usages: &mut Usages,
    warned: &mut Warned,
) {
    let holders = context.holders_of(&usage.uuid).unwrap_or_default();
    for device in devices_of(usage, node) {
        for load in device.claims(&holders, &context.containers.proc) {
            let record = load.record;
            usages.note(&record.uid, &device, load.pod_bytes.iter().sum(), idle.note(&record.uid, &device));
            let Some((excess, share)) =
                load.excess_bytes().filter(|excess| *excess > 0).zip(load.share_bytes)
            else {
                continue;
            };
            let key = (record.uid.clone(), device.name.clone());
            if warned.contains_key(&key) {
                continue;
            }
            warned.insert(key, Instant::now());
            let message = format!(
                "claim {} uses {} MiB of the memory of {}, and its share is {} MiB. Request more, or have the workload use less",
                record.name,
                (share + excess).div_ceil(1 << 20),
                device.name,
                share >> 20
            );
            for (pod, _) in record.pods.iter().zip(&load.pod_bytes).filter(|(_, bytes)| **bytes > 0) {
                let pod = PodRef { name: pod.name.clone(), uid: pod.uid.clone() };
                context.events.warn_pod(&record.namespace, &pod, "GpuShareExceeded", &message);
            }
        }
    }
}

/// Takes the samples if health checks are off.
pub async fn sample_without_a_monitor(
    context: &Context,
    samples: watch::Sender<Vec<GpuUsage>>,
) -> Result<Infallible, Fatal> {
    let mut states = context.states.clone();
    loop {
        let node = states.wait_for(|state| state.ready().is_some()).await?.shared();
        let measure = move || node.and_then(|node| GpuUsage::measure(&node.nvml, &node.library()).ok());
        samples.send_replace(
            spawn_thread("a sample", measure)?.await?.into_iter().flatten().flatten().collect(),
        );
        tokio::time::sleep(OWN_INTERVAL).await;
    }
}
