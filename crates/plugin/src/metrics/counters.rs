//! The metrics that are updated as things happen, rather than at scrape time.

use std::sync::Arc;
use std::time::Instant;

use model::DriverName;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::enforcement::UnclaimedOpens;
use super::labels::{Audience, Labels, labels};
use super::repairs::Repairs;
use crate::load::IdleTimes;

pub struct Metrics {
    driver: DriverName,
    pub prepare: Operation,
    pub unprepare: Operation,
    pub unclaimed_opens: UnclaimedOpens,
    pub repairs: Repairs,
    pub idle: Arc<IdleTimes>,
    requests: Family<Labels, Counter>,
    durations: Family<Labels, Histogram, fn() -> Histogram>,
    in_flight: Family<Labels, Gauge>,
    xids: Family<Labels, Counter>,
}

/// The metrics of one kubelet call: prepare or unprepare.
pub struct Operation {
    name: &'static str,
    successes: Counter,
    duration: Histogram,
    in_flight: Gauge,
    errors: Counter,
}

impl Metrics {
    pub fn new(driver: DriverName) -> Self {
        // The Go driver's nine buckets, and six below them.
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.05 / 64.0, 2.0, 15));
        let (requests, in_flight) =
            (Family::<Labels, Counter>::default(), Family::<Labels, Gauge>::default());
        let durations = Family::new_with_constructor(histogram);
        let [prepare, unprepare] = ["prepare", "unprepare"].map(|name| {
            let labels = labels([("driver", driver.0), ("operation", name)]);
            Operation {
                name,
                successes: requests.get_or_create_owned(&labels),
                duration: durations.get_or_create_owned(&labels),
                in_flight: in_flight.get_or_create_owned(&labels),
                errors: Counter::default(),
            }
        });
        let (unclaimed_opens, repairs, idle, xids) = Default::default();
        Self {
            driver,
            prepare,
            unprepare,
            unclaimed_opens,
            repairs,
            idle,
            requests,
            durations,
            in_flight,
            xids,
        }
    }

    pub fn count_xids(&self, gpu: &str, uuid: &str, code: u64, count: u64) {
        self.xids
            .get_or_create(&labels([("gpu", gpu), ("uuid", uuid), ("xid", &code.to_string())]))
            .inc_by(count);
    }

    pub(super) fn register(&self, registry: &mut Registry, audience: Audience) {
        self.register_calls(registry);
        registry.register("xid_errors", "XID errors, whether or not they count as faults", self.xids.clone());
        self.repairs.register(registry);
        self.unclaimed_opens.register(registry, audience);
    }

    /// Registers the metrics of the kubelet's calls.
    pub fn register_calls(&self, registry: &mut Registry) {
        registry.register("requests", "Claims that were prepared or unprepared", self.requests.clone());
        registry.register("request_duration_seconds", "How long that took", self.durations.clone());
        registry.register(
            "requests_inflight",
            "Claims that are being prepared or unprepared",
            self.in_flight.clone(),
        );
        for Operation { name, errors, .. } in [&self.prepare, &self.unprepare] {
            let labels = [
                ("driver".into(), self.driver.0.into()),
                ("error_type".into(), format!("{name}_devices").into()),
            ];
            let labelled = registry.sub_registry_with_labels(labels.into_iter());
            labelled.register(
                format!("node_{name}_errors"),
                format!("Claims that failed to {name}"),
                errors.clone(),
            );
        }
    }
}

impl Operation {
    pub async fn measure<T, E>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        /// Records the outcome on drop, so that a call which the kubelet cancels counts as an error.
        struct Flight<'a>(&'a Operation, bool);
        impl Drop for Flight<'_> {
            fn drop(&mut self) {
                self.0.in_flight.dec();
                if self.1 { &self.0.successes } else { &self.0.errors }.inc();
            }
        }
        self.in_flight.inc();
        let (start, mut flight) = (Instant::now(), Flight(self, false));
        let outcome = work.await;
        flight.1 = outcome.is_ok();
        if flight.1 {
            self.duration.observe(start.elapsed().as_secs_f64());
        }
        outcome
    }
}
