//! What the long-running commands share: one thread, the cluster, and the signal to stop.

use std::convert::Infallible;
use std::path::Path;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::Fatal;

/// SIGTERM and SIGINT, caught from the start.
pub struct Stop([Signal; 2]);

impl Stop {
    /// Runs `work` until a signal comes, which is no failure.
    pub async fn or_failure_of(
        self,
        work: impl Future<Output = Result<Infallible, Fatal>>,
    ) -> Result<(), Fatal> {
        let [mut terminate, mut interrupt] = self.0;
        let outcome = tokio::select! {
            failure = work => failure.map(drop),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };
        tracing::info!("stopping");
        outcome
    }
}

pub fn run(main: impl AsyncFnOnce(Stop) -> Result<(), Fatal>) -> Result<(), Fatal> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        main(Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?])).await
    })
}

pub async fn connect(kubeconfig: Option<&Path>) -> Result<kube::Client, Fatal> {
    Ok(kubelet_plugin::connect(kubeconfig)
        .await
        .map_err(|cause| format!("no access to a cluster: {cause}"))?)
}
