//! The resets of GPUs, and how long their faults last.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use model::devices::gpu_name;
use model::faults::{Fault, Faults};
use nvidia::Gpu;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::labels::{Labels, labels};

pub struct Repairs {
    resets: Family<Labels, Counter>,
    reset_duration: Histogram,
    repair_duration: Histogram,
}

impl Default for Repairs {
    fn default() -> Self {
        Self {
            resets: Family::default(),
            reset_duration: Histogram::new(exponential_buckets(1.0, 2.0, 9)),
            repair_duration: Histogram::new(exponential_buckets(7.5, 2.0, 14)),
        }
    }
}

impl Repairs {
    pub fn count_reset(&self, gpu: &Gpu, has_succeeded: bool, took: Duration) {
        let result = if has_succeeded { "succeeded" } else { "failed" };
        self.resets
            .get_or_create(&labels([("gpu", &gpu_name(gpu)), ("uuid", &gpu.uuid), ("result", result)]))
            .inc();
        self.reset_duration.observe(took.as_secs_f64());
    }

    /// A GPU's repair ends when the last of its faults is cleared.
    pub fn note_recoveries(&self, cleared: &[Fault], remaining: &Faults) {
        let oldest =
            BTreeMap::from_iter(cleared.iter().rev().map(|fault| (&fault.location.gpu, fault.since.0)));
        for (_, since) in oldest.into_iter().filter(|(gpu, _)| remaining.of(gpu).next().is_none()) {
            self.repair_duration.observe(Timestamp::now().duration_since(since).as_secs_f64().max(0.0));
        }
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("gpu_resets", "Resets of a GPU by the plugin", self.resets.clone());
        registry.register(
            "gpu_reset_duration_seconds",
            "How long a reset and its checks took",
            self.reset_duration.clone(),
        );
        registry.register(
            "gpu_repair_duration_seconds",
            "The time from a GPU's fault to its recovery",
            self.repair_duration.clone(),
        );
    }
}
