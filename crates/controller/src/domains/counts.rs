//! The controller's metrics.

use model::domains::Readiness;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub ready: usize,
    pub not_ready: usize,
    pub free_channels: usize,
    pub assigned_channels: usize,
    /// The channels of deleted domains that something may still hold.
    pub held_channels: usize,
}

impl Counts {
    /// Only the leader has counts.
    pub fn register(counts: &watch::Receiver<Option<Self>>, registry: &mut Registry) {
        let Some(counts) = *counts.borrow() else { return };
        let mut register = |name, help, label, values: &[(&'static str, usize)]| {
            let family = Family::<[(&str, &str); 1], Gauge>::default();
            for (value, count) in values {
                family.get_or_create(&[(label, value)]).set((*count).try_into().unwrap_or(i64::MAX));
            }
            registry.register(name, help, family);
        };
        let by_status =
            [(Readiness::Ready.name(), counts.ready), (Readiness::NotReady.name(), counts.not_ready)];
        register("compute_domain_info", "ComputeDomains, by their status", "status", &by_status);
        let by_state = [
            ("free", counts.free_channels),
            ("assigned", counts.assigned_channels),
            ("held", counts.held_channels),
        ];
        register(
            "compute_domain_channels",
            "The IMEX channels that are kept for ComputeDomains",
            "state",
            &by_state,
        );
    }
}
