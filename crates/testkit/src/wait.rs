//! Polls until a condition holds.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Far longer than anything takes, so that a busy machine fails no test.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

/// Waits until what `observe` sees is `wanted`, and returns it.
#[track_caller]
pub fn wait_for<T: Debug>(what: &str, mut observe: impl FnMut() -> T, wanted: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        let seen = observe();
        if wanted(&seen) {
            return seen;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}; last saw {seen:#?}");
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(300)));
    }
}

/// Waits until something holds.
#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    wait_for(what, holds, |holds| *holds);
}
