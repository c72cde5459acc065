//! The labels of a series, and which callers may see them.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub type Labels = Vec<(&'static str, String)>;

pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.into())).into()
}

/// Who a scrape is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Any pod may be asking, so series are summed over the labels that name tenants.
    Anyone,
    Operator,
}

impl Audience {
    pub fn redact(self, mut labels: Labels) -> Labels {
        labels.retain(|(name, _)| self == Self::Operator || !["namespace", "claim", "pod"].contains(name));
        labels
    }
}

/// Registers a gauge. Values with the same labels are summed.
pub fn gauge(
    registry: &mut Registry,
    name: &str,
    help: &str,
    values: impl IntoIterator<Item = (Labels, i64)>,
) {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).inc_by(value);
    }
    registry.register(name, help, family);
}
