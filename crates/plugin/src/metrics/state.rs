//! The gauges, which are read from the node's state at each scrape.

use std::sync::Arc;

use kubelet_plugin::{DeviceHealth, Health};
use model::devices::gpu_name;
use model::faults::Fault;
use model::record::DeviceKind;
use node::NodeState;
use prepare::Context;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use super::counters::Metrics;
use super::enforcement;
use super::labels::{Audience, gauge, labels};
use super::usage::Meter;

#[derive(Clone)]
pub struct Sources {
    pub(super) context: Arc<Context>,
    metrics: Arc<Metrics>,
    meter: Arc<Meter>,
    health: watch::Receiver<Vec<DeviceHealth>>,
}

impl Sources {
    pub fn new(
        context: Arc<Context>,
        metrics: Arc<Metrics>,
        health: watch::Receiver<Vec<DeviceHealth>>,
    ) -> Self {
        Self { meter: Arc::new(Meter::new(context.clone(), metrics.idle.clone())), context, metrics, health }
    }

    /// Reads every claim record from disk, so it may block.
    pub(super) fn scrape(&self, audience: Audience) -> String {
        process::http::metrics_text(|registry| {
            self.metrics.register(registry, audience);
            self.register_health(registry);
            self.register_claims(registry, audience);
            enforcement::register_mode(registry, self.context.grant_hook.root.as_ref());
        })
    }

    fn register_health(&self, registry: &mut Registry) {
        let (state, faults) = (self.context.states.borrow().clone(), self.context.faults.borrow().clone());
        let states = ["starting", "unavailable", "maintenance", "ready"];
        let now = match state {
            NodeState::Unknown => states[0],
            NodeState::Unavailable(_) => states[1],
            NodeState::Maintenance(_) => states[2],
            NodeState::Ready(_) => states[3],
        };
        let of_state = |state| (labels([("state", state)]), (state == now).into());
        gauge(registry, "node_state", "1 for the state that the node's driver is in", states.map(of_state));

        let gpus = state.ready().into_iter().flat_map(|node| node.known_gpus());
        let is_healthy = |gpu: &nvidia::Gpu| {
            let answers = state.ready().is_some_and(|node| node.inventory.gpu(&gpu.uuid).is_some());
            answers && faults.iter().all(|fault| fault.location.gpu != gpu.uuid)
        };
        let of_gpu = |gpu| (labels([("gpu", &gpu_name(gpu)), ("uuid", &gpu.uuid)]), is_healthy(gpu).into());
        gauge(registry, "gpu_healthy", "1 if no part of the GPU has a fault", gpus.clone().map(of_gpu));
        let is_clean = |gpu: &nvidia::Gpu| {
            let stored = state
                .ready()
                .and_then(|node| self.context.store.hand_overs.get(&gpu.uuid, &node.driver_load));
            !stored.is_some_and(|stored| stored.is_withdrawn)
        };
        let of_gpu = |gpu| (labels([("gpu", &gpu_name(gpu)), ("uuid", &gpu.uuid)]), is_clean(gpu).into());
        gauge(
            registry,
            "gpu_clean",
            "0 if a part of the GPU is withdrawn because of leftovers",
            gpus.map(of_gpu),
        );

        let of_fault = |Fault { location, name, cause, .. }: &Fault| {
            let xid = cause.xid().map(|code| code.to_string()).unwrap_or_default();
            (labels([("gpu", name), ("uuid", &location.gpu), ("cause", cause.kind()), ("xid", &xid)]), 1)
        };
        let is_here = |fault: &&Fault| state.ready().is_none_or(|node| fault.concerns(&node.inventory));
        gauge(
            registry,
            "gpu_faults",
            "Faults that keep devices unschedulable",
            faults.iter().filter(is_here).map(of_fault),
        );

        let silent = state.ready().map_or(0, |node| node.inventory.silent.len() + node.inventory.unlisted);
        gauge(
            registry,
            "unresponsive_gpus",
            "GPUs that did not answer the last scan",
            [(Vec::new(), count(silent))],
        );
    }

    fn register_claims(&self, registry: &mut Registry, audience: Audience) {
        let store = &self.context.store;
        let mut records: Vec<_> = store
            .claims
            .uids()
            .into_iter()
            .flatten()
            .filter_map(|uid| store.claims.read(&uid).ok()?)
            .collect();
        let pending = store.pending_releases.uids().unwrap_or_default();
        records.retain(|record| !pending.contains(&record.uid));
        self.context.containers.update_pods(&mut records);
        gauge(
            registry,
            "pending_releases",
            "Ended claims whose devices are not yet restored",
            [(Vec::new(), count(pending.len()))],
        );

        let node = self.context.states.borrow().shared();
        self.meter.register(registry, node.as_ref(), &records, audience);

        let of_type = |kind| {
            labels([("node", &self.context.node_name), ("driver", store.driver.0), ("device_type", kind)])
        };
        let held =
            records.iter().flat_map(|record| &record.devices).map(|device| (of_type(device.kind.label()), 1));
        let all = DeviceKind::LABELS.map(|kind| (of_type(kind), 0)).into_iter().chain(held);
        gauge(registry, "prepared_devices", "Devices that are prepared for claims", all);

        let health = self.health.borrow().clone();
        let unhealthy: Vec<_> =
            health.iter().filter(|d| matches!(d.health, Health::Unhealthy(_))).map(|d| &d.device).collect();
        let (mut holders, mut affected) = (Vec::new(), Vec::new());
        for (record, device) in
            records.iter().flat_map(|record| record.owned().map(move |device| (record, device)))
        {
            let pods =
                record.pods.iter().map(|pod| pod.name.as_str()).chain(record.pods.is_empty().then_some(""));
            for pod in pods {
                let holder = [
                    ("device", &*device.name),
                    ("namespace", &record.namespace),
                    ("claim", &record.name),
                    ("pod", pod),
                ];
                let holder = (audience.redact(labels(holder)), 1);
                affected.extend(unhealthy.contains(&&device.name).then(|| holder.clone()));
                holders.push(holder);
            }
        }
        gauge(registry, "device_holders", "The claims and pods that hold each device", holders);
        gauge(registry, "unhealthy_device_holders", "Those of them whose device is unhealthy", affected);
    }
}

fn count(amount: usize) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}
