//! Runs a long-lived command on one thread, until it is told to stop.

use std::convert::Infallible;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::supervisor::Fatal;

/// SIGTERM and SIGINT, caught from the start of the command.
pub struct Stop([Signal; 2]);

impl Stop {
    /// Runs `work` until it fails or a signal arrives. A signal gives `Ok`.
    pub async fn or_failure_of(
        self,
        work: impl Future<Output = Result<Infallible, Fatal>>,
    ) -> Result<(), Fatal> {
        let outcome = self.or_outcome_of(work).await;
        tracing::info!("stopping");
        outcome.transpose().map(drop)
    }

    /// Returns `None` if a signal comes before `work` has ended.
    pub async fn or_outcome_of<T>(self, work: impl Future<Output = T>) -> Option<T> {
        let [mut terminate, mut interrupt] = self.0;
        tokio::select! {
            outcome = work => Some(outcome),
            _ = terminate.recv() => None,
            _ = interrupt.recv() => None,
        }
    }
}

/// Runs `main` on a single-threaded runtime.
pub fn run(main: impl AsyncFnOnce(Stop) -> Result<(), Fatal>) -> Result<(), Fatal> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        main(Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?])).await
    })
}
