//! How often a domain's status is written.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Spaces a domain's writes ever wider while its nodes keep changing, so that a large job causes few.
#[derive(Clone, Copy)]
pub struct WriteBackoff {
    written: Instant,
    pause: Duration,
}

impl WriteBackoff {
    /// The backoff after a write at `now`, or `None` if that write must wait. A change between Ready and NotReady is urgent.
    pub fn after_a_write(last: Option<Self>, now: Instant, is_urgent: bool) -> Option<Self> {
        let pause = match last.map(|last| (now - last.written, last.pause)) {
            Some((since, pause)) if since < if is_urgent { FIRST_PAUSE } else { pause } => return None,
            Some((since, pause)) if since < 2 * LONGEST_PAUSE => LONGEST_PAUSE.min(2 * pause),
            _ => FIRST_PAUSE,
        };
        Some(Self { written: now, pause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_minutes_of_changes_take_few_writes_but_a_failure_does_not_wait() {
        let (start, mut backoff, mut writes) = (Instant::now(), None, 0);
        let at = |seconds| start + Duration::from_secs(seconds);
        for second in 0..300 {
            if let Some(next) = WriteBackoff::after_a_write(backoff, at(second), false) {
                (backoff, writes) = (Some(next), writes + 1);
            }
        }
        assert_eq!(writes, 14);
        assert!(WriteBackoff::after_a_write(backoff, at(300), false).is_none());
        assert!(WriteBackoff::after_a_write(backoff, at(300), true).is_some());
        assert_eq!(WriteBackoff::after_a_write(backoff, at(400), false).unwrap().pause, FIRST_PAUSE);
    }
}
