//! Metrics on whether enforcement is active, and on opens of unclaimed devices.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use device_cgroup::{Cgroup, Mode, Rules};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::labels::{Audience, Labels, gauge, labels};

/// Pod names are unbounded, so opens beyond this many series are counted together, with empty labels.
const MAX_SERIES: usize = 1000;
/// How long a series outlasts its last open.
const SERIES_LIFE: Duration = Duration::from_secs(3600);

/// Each series' count, and when it last rose.
#[derive(Default)]
pub struct UnclaimedOpens(Mutex<HashMap<Labels, (u64, Instant)>>);

impl UnclaimedOpens {
    /// Counts one open. Returns whether it is the first of its series.
    pub fn count(&self, namespace: &str, pod: &str, device: &str, denied: bool, now: Instant) -> bool {
        let verdict = if denied { "denied" } else { "allowed" };
        let series_of = |namespace, pod, device| {
            labels([("namespace", namespace), ("pod", pod), ("device", device), ("verdict", verdict)])
        };
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, (_, last)| now.duration_since(*last) < SERIES_LIFE);
        let own = series_of(namespace, pod, device);
        let series =
            if all.len() < MAX_SERIES || all.contains_key(&own) { own } else { series_of("", "", "") };
        let (count, last) = all.entry(series).or_insert((0, now));
        (*count, *last) = (*count + 1, now);
        *count == 1
    }

    pub(super) fn register(&self, registry: &mut Registry, audience: Audience) {
        let family = Family::<Labels, Counter>::default();
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for (series, (count, _)) in all.iter().filter(|(_, (_, last))| last.elapsed() < SERIES_LIFE) {
            family.get_or_create(&audience.redact(series.clone())).inc_by(*count);
        }
        registry.register(
            "unclaimed_device_opens",
            "Opens of devices that the container has not claimed",
            family,
        );
    }
}

/// Reads the mode from the kernel, so the gauge shows the mode in force rather than the configured one.
pub(super) fn register_mode(registry: &mut Registry, root: Option<&Cgroup>) {
    let active = root.and_then(|root| Rules::find(root).ok()?).map(|rules| rules.mode());
    let modes = [(Mode::Audit, "audit"), (Mode::Enforce, "enforce")]
        .map(|(mode, name)| (labels([("mode", name)]), (active == Some(mode)).into()));
    gauge(registry, "enforcement_active", "1 for the mode of the device rules that are in force", modes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_are_bounded_and_old_ones_make_way() {
        let (opens, start) = (UnclaimedOpens::default(), Instant::now());
        let open = |pod: usize, at| opens.count("n", &pod.to_string(), "/dev/nvidia0", true, at);
        assert_eq!((0..MAX_SERIES + 50).filter(|pod| open(*pod, start)).count(), MAX_SERIES + 1);
        assert!(!open(0, start + SERIES_LIFE / 2));
        assert!(open(MAX_SERIES + 1, start + SERIES_LIFE));
        assert_eq!(opens.0.lock().unwrap().len(), 2);
    }
}
