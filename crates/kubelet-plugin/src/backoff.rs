//! The pauses between retries.

use std::time::Duration;

use backon::ExponentialBuilder;

/// Pauses that double from `first` up to `longest`, and never run out.
pub(crate) const fn doubling(first: Duration, longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times()
}
