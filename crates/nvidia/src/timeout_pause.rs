//! The pause after a regular query has timed out. Each timeout may leave a thread stuck in the worker, so the pause
//! doubles until the query is answered again.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_secs(30)).without_max_delay().without_max_times();

pub(crate) struct TimeoutPause {
    backoff: ExponentialBackoff,
    /// When the query last timed out, and how long to wait before the next.
    last: Option<(Instant, Duration)>,
}

impl Default for TimeoutPause {
    fn default() -> Self {
        Self { backoff: BACKOFF.build(), last: None }
    }
}

impl TimeoutPause {
    pub(crate) fn is_on(&self) -> bool {
        self.last.is_some_and(|(at, pause)| at.elapsed() < pause)
    }

    /// Passes on a query's answer, which is `None` after a timeout.
    pub(crate) fn note<T>(&mut self, answer: Option<T>) -> Option<T> {
        match answer {
            Some(_) => *self = Self::default(),
            None => self.last = self.backoff.next().map(|pause| (Instant::now(), pause)),
        }
        answer
    }
}
