//! How long each claimed device has done no work, as far as this process has seen.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::attribution::Measured;

/// When each claim was first seen on a device, or the device last worked. The key has the claim's UID and the device's UUID.
#[derive(Default)]
pub struct IdleTimes(Mutex<BTreeMap<(String, String), Instant>>);

impl IdleTimes {
    /// Takes a measurement into account, and returns for how long the device has been idle under this claim. Returns
    /// `None` if the measurement does not tell.
    pub fn note(&self, claim: &str, device: &Measured<'_>) -> Option<Duration> {
        let mut times = self.times();
        let since = times.entry((claim.into(), device.uuid.into())).or_insert_with(Instant::now);
        if device.is_working != Some(false) {
            *since = Instant::now();
        }
        device.is_working.map(|_| since.elapsed())
    }

    pub fn retain_claims(&self, is_prepared: impl Fn(&str) -> bool) {
        self.times().retain(|(claim, _), _| is_prepared(claim));
    }

    fn times(&self) -> MutexGuard<'_, BTreeMap<(String, String), Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
