//! GPU memory and utilisation metrics, by device and by the claim and pod that use it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use model::record::Record;
use node::NodeSnapshot;
use node::host::pod_of;
use nvidia::{GpuUsage, Memory, ProcessUsage};
use process::supervisor;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::labels::{Audience, Labels, labels};

/// How long a reading is reused, so that no scraper can keep NVML busy.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// How long a scrape waits for NVML. A hung GPU must not fail the scrape, whose health metrics report the hang.
const TIMEOUT: Duration = Duration::from_secs(3);
const STALE_AFTER: Duration = Duration::from_secs(120);

/// Queries NVML only when a scrape needs a reading, never in the background.
pub struct Meter {
    host_proc: PathBuf,
    reading: Mutex<Reading>,
    taken: Condvar,
}

#[derive(Default)]
struct Reading {
    is_under_way: bool,
    at: Option<Instant>,
    gpus: Vec<GpuUsage>,
}

/// One whole GPU or partition.
struct Measured<'a> {
    name: String,
    uuid: &'a str,
    memory: Option<Memory>,
    utilization: Option<f64>,
    processes: Vec<&'a ProcessUsage>,
}

type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

impl Meter {
    pub fn new(host_proc: PathBuf) -> Self {
        Self { host_proc, reading: Mutex::default(), taken: Condvar::new() }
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
        let [total, used, busy, claim_used, claim_busy] = [
            ("device_memory_total_bytes", "A device's memory"),
            ("device_memory_used_bytes", "What is in use of it"),
            ("device_utilization_ratio", "The part of the time in which a kernel ran on a whole GPU"),
            ("claim_memory_used_bytes", "What each pod of each claim uses of a device's memory"),
            ("claim_utilization_ratio", "The utilisation of a GPU that one pod has to itself"),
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
        for device in self.read(node).iter().flat_map(|gpu| devices_of(gpu, node)) {
            let own = labels([("device", &device.name), ("uuid", device.uuid)]);
            add(&total, &own, device.memory.map(|memory| memory.total_bytes as f64));
            add(&used, &own, device.memory.map(|memory| memory.used_bytes as f64));
            add(&busy, &own, device.utilization);

            let holds_it = |record: &&Record| record.owned().any(|held| held.own_uuid() == Some(device.uuid));
            let holders: Vec<_> = records.iter().filter(holds_it).collect();
            let users = users_of(&device, &holders, &self.host_proc);
            let is_alone = users.len() == 1;
            for ((namespace, claim, pod), bytes) in users {
                let user = [own.clone(), labels([("namespace", namespace), ("claim", claim), ("pod", &pod)])]
                    .concat();
                let user = audience.redact(user);
                let all = device.memory.filter(|_| is_alone).map(|memory| memory.used_bytes);
                add(&claim_used, &user, Some(all.unwrap_or(bytes) as f64));
                add(&claim_busy, &user, device.utilization.filter(|_| is_alone));
            }
        }
    }
}

fn devices_of<'a>(usage: &'a GpuUsage, node: &NodeSnapshot) -> Vec<Measured<'a>> {
    let Some(gpu) = node.inventory.gpu(&usage.uuid) else { return Vec::new() };
    let processes = usage.processes.iter().flatten();
    let whole = Measured {
        name: model::devices::gpu_name(gpu),
        uuid: &usage.uuid,
        memory: usage.memory,
        utilization: usage.utilization.map(|busy| f64::from(busy.compute_percent) / 100.0),
        processes: processes.clone().collect(),
    };
    let partitions = usage.partitions.iter().filter_map(|measured| {
        let partition = gpu.partitions.iter().find(|partition| partition.compute.uuid == measured.uuid)?;
        let is_on_it = |process: &&ProcessUsage| {
            (process.instance_id, process.compute_id)
                == (Some(measured.instance_id), Some(measured.compute_id))
        };
        Some(Measured {
            name: model::devices::Allocatable { gpu, kind: model::devices::Kind::Existing(partition) }.name(),
            uuid: &measured.uuid,
            memory: measured.memory,
            utilization: None,
            processes: processes.clone().filter(is_on_it).collect(),
        })
    });
    std::iter::once(whole).chain(partitions).collect()
}

/// Returns the GPU memory that each pod's processes use, by namespace, claim and pod.
fn users_of<'a>(
    device: &Measured<'_>,
    holders: &[&'a Record],
    host_proc: &Path,
) -> BTreeMap<(&'a str, &'a str, String), u64> {
    let mut by_uid = BTreeMap::<_, u64>::new();
    for process in &device.processes {
        if let Some(pod) = pod_of(&host_proc.join(process.pid.to_string())) {
            *by_uid.entry(pod).or_default() += process.used_bytes.unwrap_or(0);
        }
    }
    let mut users = BTreeMap::new();
    for record in holders {
        let user = |pod: &str| (record.namespace.as_str(), record.name.as_str(), pod.to_owned());
        users.extend(record.pods.is_empty().then(|| (user(""), 0)));
        users.extend(
            record.pods.iter().map(|pod| (user(&pod.name), by_uid.get(&pod.uid).copied().unwrap_or(0))),
        );
    }
    users
}
