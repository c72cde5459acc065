//! The analysis, on clusters that are built in memory.

mod fleet;
mod holdings;
mod reasons;

use serde_json::{Value, from_value, json};

use super::claims::Claims;
use super::cluster::Collector;
use super::fetch::Snapshot;
use super::query::{Detail, Query};
use super::render;
use super::report::Report;
use crate::gpu_driver::DRIVER_NAME;

/// Each profile's name, size and possible start slots. As on an A100, the small profile never gets the last slot.
const PROFILES: [(&str, u32, &[u32]); 2] = [("1g", 1, &[0, 1, 2, 3, 4, 5, 6]), ("3g", 4, &[0, 4])];

#[derive(Default)]
struct Scene {
    slices: Vec<Value>,
    claims: Vec<Value>,
    nodes: Vec<Value>,
}

impl Scene {
    fn node(mut self, name: &str, devices: impl IntoIterator<Item = Value>) -> Self {
        let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
        let devices = Vec::from_iter(devices);
        self.slices.push(json!({"driver": DRIVER_NAME, "nodeName": name, "pool": pool, "devices": devices}));
        self
    }

    /// A node whose GPUs are partitioned on demand. Partitions are named as in `gpu-0-mig-1g-3`.
    fn dynamic_mig_node(self, name: &str, gpus: u32) -> Self {
        let counters = |slots: std::ops::Range<u32>, engines: u32| {
            let slots = slots.map(|slot| (format!("memory-slice-{slot}"), json!({"value": "1"})));
            Value::from_iter(slots.chain([("multiprocessors".into(), json!({"value": engines.to_string()}))]))
        };
        let (mut devices, mut sets) = (Vec::new(), Vec::new());
        for number in 0..gpus {
            let set = format!("gpu-{number}-counter-set");
            let consuming = |device, counters| {
                with(device, "consumesCounters", json!([{"counterSet": set, "counters": counters}]))
            };
            devices.push(consuming(gpu(number), counters(0..8, 7)));
            for (profile, size, starts) in PROFILES {
                let place = |start: &u32| {
                    consuming(partition(number, profile, *start), counters(*start..start + size, size.min(3)))
                };
                devices.extend(starts.iter().map(place));
            }
            sets.push(json!({"name": set, "counters": counters(0..8, 7)}));
        }
        let mut scene = self.node(name, devices);
        scene.slices.last_mut().unwrap()["sharedCounters"] = sets.into();
        scene
    }

    /// A claim for each of these devices, which are written as `a/gpu-0`.
    fn held(self, devices: &[&str]) -> Self {
        devices.iter().fold(self, |scene, device| scene.held_with(device, json!({})))
    }

    fn held_with(mut self, device: &str, mut result: Value) -> Self {
        let (pool, device) = device.split_once('/').unwrap();
        for (field, value) in
            [("request", "gpu"), ("driver", DRIVER_NAME), ("pool", pool), ("device", device)]
        {
            result[field] = value.into();
        }
        let metadata = json!({"namespace": "team", "name": format!("claim-{}", self.claims.len())});
        self.claims.push(
            json!({"metadata": metadata, "status": {"allocation": {"devices": {"results": [result]}}}}),
        );
        self
    }

    /// The report, with these pending claims, as JSON and as tables.
    fn report(&self, pending: &[Value]) -> (Value, String) {
        self.report_by(&[Detail::Gpu, Detail::Claim], pending)
    }

    fn report_by(&self, by: &[Detail], pending: &[Value]) -> (Value, String) {
        let mut claims = Claims::default();
        for (name, driver, kind) in
            [("gpu", DRIVER_NAME, "gpu"), ("mig", DRIVER_NAME, "mig"), ("nic", "example.com", "nic")]
        {
            let expression =
                format!("device.driver == '{driver}' && device.attributes['{driver}'].type == '{kind}'");
            let spec = json!({"selectors": [{"cel": {"expression": expression}}]});
            claims.add_class(from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap());
        }
        let pending = pending
            .iter()
            .map(|it| json!({"metadata": {"namespace": "team", "name": "new"}, "spec": {"devices": it}}));
        self.claims.iter().cloned().chain(pending).for_each(|claim| claims.add(from_value(claim).unwrap()));
        let mut collector = Collector::new(&claims);
        self.slices.iter().for_each(|spec| collector.add(from_value(json!({"spec": spec})).unwrap()));
        let cluster = collector.finish();
        let (mut snapshot, query) = (
            Snapshot { claims, cluster, ..Default::default() },
            Query { by: by.into(), ..Default::default() },
        );
        self.nodes.iter().for_each(|node| snapshot.nodes.add(&from_value(node.clone()).unwrap()));
        let report = Report::new(&snapshot, &query);
        (json!(report), render::tables(&report, &query))
    }
}

fn with(mut object: Value, field: &str, value: Value) -> Value {
    object[field] = value;
    object
}

/// GPUs 0 and 1 are one NVLink group, 2 and 3 the next.
fn gpu(number: u32) -> Value {
    let attributes = json!({"type": {"string": "gpu"}, "uuid": {"string": format!("GPU-{number}")}, "nvlinkGroup": {"int": number / 2}});
    json!({"name": format!("gpu-{number}"), "attributes": attributes, "capacity": {"memory": {"value": "80Gi"}}})
}

fn partition(gpu: u32, profile: &str, start: u32) -> Value {
    let attributes = json!({"type": {"string": "mig"}, "profile": {"string": profile}, "parentUUID": {"string": format!("GPU-{gpu}")}});
    json!({"name": format!("gpu-{gpu}-mig-{profile}-{start}"), "attributes": attributes})
}

fn shareable(number: u32) -> Value {
    let policy = json!({"default": "80Gi", "validRange": {"min": "1Gi", "step": "1Gi", "max": "80Gi"}});
    let capacity = json!({"memory": {"value": "80Gi", "requestPolicy": policy}});
    with(with(gpu(number), "capacity", capacity), "allowMultipleAllocations", true.into())
}

fn share(memory: &str) -> Value {
    json!({"shareID": memory, "consumedCapacity": {"memory": memory}})
}

fn tainted(device: Value, key: &str, effect: &str) -> Value {
    with(device, "taints", json!([{"key": key, "value": "79", "effect": effect}]))
}
