//! GPU memory and utilisation metrics, by device and by the claim and pod that use it.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use model::record::Record;
use node::NodeSnapshot;
use nvidia::GpuUsage;
use prepare::Context;
use prepare::hand_over::{free_devices, unclaimed_processes};
use process::supervisor;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::labels::{Audience, Labels, labels};
use crate::load::{IdleTimes, devices_of};

/// How long a reading is reused, so that no scraper can keep NVML busy.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// How long a scrape waits for NVML. A hung GPU must not fail the scrape, whose health metrics report the hang.
const TIMEOUT: Duration = Duration::from_secs(3);
const STALE_AFTER: Duration = Duration::from_secs(120);

/// Queries NVML only when a scrape needs a reading, never in the background.
pub struct Meter {
    context: Arc<Context>,
    idle: Arc<IdleTimes>,
    reading: Mutex<Reading>,
    taken: Condvar,
}

#[derive(Default)]
struct Reading {
    is_under_way: bool,
    at: Option<Instant>,
    gpus: Vec<GpuUsage>,
}

type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

impl Meter {
    pub fn new(context: Arc<Context>, idle: Arc<IdleTimes>) -> Self {
        Self { context, idle, reading: Mutex::default(), taken: Condvar::new() }
    }

    fn read(self: &Arc<Self>, node: &Arc<NodeSnapshot>) -> Vec<GpuUsage> {
        let mut reading = self.reading.lock().unwrap_or_else(PoisonError::into_inner);
        if !reading.is_under_way && reading.at.is_none_or(|at| at.elapsed() > FRESH_FOR) {
            let (meter, node) = (self.clone(), node.clone());
            let measure = move || {
                let gpus = GpuUsage::measure(&node.nvml, &node.library());
                let gpus = gpus.into_iter().flatten().flatten().collect();
                *meter.reading.lock().unwrap_or_else(PoisonError::into_inner) =
                    Reading { is_under_way: false, at: Some(Instant::now()), gpus };
                meter.taken.notify_all();
            };
            reading.is_under_way = supervisor::spawn_thread("the meter", measure).is_ok();
        }
        let waited = self.taken.wait_timeout_while(reading, TIMEOUT, |reading| reading.is_under_way);
        let reading = waited.unwrap_or_else(PoisonError::into_inner).0;
        if reading.at.is_some_and(|at| at.elapsed() < STALE_AFTER) {
            reading.gpus.clone()
        } else {
            Vec::new()
        }
    }

    pub(super) fn register(
        self: &Arc<Self>,
        registry: &mut Registry,
        node: Option<&Arc<NodeSnapshot>>,
        records: &[Record],
        audience: Audience,
    ) {
        let [total, used, busy, unclaimed, claim_used, claim_busy, claim_idle, claim_excess] = [
            ("device_memory_total_bytes", "A device's memory"),
            ("device_memory_used_bytes", "What is in use of it"),
            ("device_utilization_ratio", "The part of the time in which a kernel ran on a whole GPU"),
            ("device_unclaimed_processes", "Compute processes on a device that no claim holds"),
            ("claim_memory_used_bytes", "What each pod of each claim uses of a device's memory"),
            ("claim_utilization_ratio", "The utilisation of a GPU that one pod has to itself"),
            ("claim_idle_seconds", "How long a claimed device has done no work"),
            (
                "claim_memory_over_share_bytes",
                "How much more of a device's memory than its share a claim uses",
            ),
        ]
        .map(|(name, help)| {
            let family = Gauges::default();
            registry.register(name, help, family.clone());
            family
        });
        let add = |family: &Gauges, labels: &Labels, value: Option<f64>| {
            value.map(|value| family.get_or_create(labels).inc_by(value))
        };
        let Some(node) = node else { return };
        for usage in self.read(node) {
            let free = node
                .inventory
                .gpu(&usage.uuid)
                .map(|gpu| free_devices(node, gpu, &usage, records))
                .unwrap_or_default();
            let if_listed = |value: Option<f64>| value.filter(|_| usage.processes.is_some());
            for device in devices_of(&usage, node) {
                let own = labels([("device", &device.name), ("uuid", device.uuid)]);
                add(&total, &own, device.memory.map(|memory| memory.total_bytes as f64));
                add(&used, &own, device.memory.map(|memory| memory.used_bytes as f64));
                add(&busy, &own, device.utilization);
                let free = free.iter().find(|load| load.uuid == device.uuid);
                add(
                    &unclaimed,
                    &own,
                    if_listed(Some(
                        free.map_or(0, |load| unclaimed_processes(&self.context, load).len()) as f64
                    )),
                );

                let loads = device.claims(records, &self.context.containers.proc);
                let is_alone = loads.iter().map(|load| load.pod_bytes.len().max(1)).sum::<usize>() == 1;
                for load in loads {
                    let record = load.record;
                    let claim =
                        [own.clone(), labels([("namespace", &record.namespace), ("claim", &record.name)])]
                            .concat();
                    // All claims of a device share its idle time, so an anonymous scrape gets the longest and not the sum.
                    let (idle, series) =
                        (self.idle.note(&record.uid, &device), audience.redact(claim.clone()));
                    if let Some(idle) = idle {
                        let longest = claim_idle.get_or_create_owned(&series);
                        longest.set(longest.get().max(idle.as_secs() as f64));
                    }
                    add(&claim_excess, &series, if_listed(load.excess_bytes().map(|bytes| bytes as f64)));

                    let pods = record.pods.iter().map(|pod| pod.name.as_str()).zip(load.pod_bytes);
                    for (pod, bytes) in pods.chain(record.pods.is_empty().then_some(("", 0))) {
                        let user = audience.redact([claim.clone(), labels([("pod", pod)])].concat());
                        let all = device.memory.filter(|_| is_alone).map(|memory| memory.used_bytes);
                        add(&claim_used, &user, Some(all.unwrap_or(bytes) as f64));
                        add(&claim_busy, &user, device.utilization.filter(|_| is_alone));
                    }
                }
            }
        }
    }
}
