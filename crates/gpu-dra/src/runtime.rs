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
        let outcome = self.or_outcome_of(work).await;
        tracing::info!("stopping");
        outcome.transpose().map(drop)
    }

    /// `None` if a signal comes first.
    pub async fn or_outcome_of<T>(self, work: impl Future<Output = T>) -> Option<T> {
        let [mut terminate, mut interrupt] = self.0;
        tokio::select! {
            outcome = work => Some(outcome),
            _ = terminate.recv() => None,
            _ = interrupt.recv() => None,
        }
    }
}

/// Ends the process if the thread or task that holds it panics. The probes would pass without that part, and a
/// restart mends it.
pub struct Vital(pub &'static str);

impl Drop for Vital {
    fn drop(&mut self) {
        if std::thread::panicking() {
            tracing::error!("{} has hit a bug, so the process ends", self.0);
            std::process::exit(1);
        }
    }
}

/// Runs a task that is [`Vital`].
pub fn spawn_vital<T>(name: &'static str, task: impl Future<Output = T> + Send + 'static) {
    tokio::spawn(async move {
        let _vital = Vital(name);
        task.await;
    });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vital_thread_or_task_takes_the_process_with_it() {
        const PART: &str = "PANICKING_PART";
        match std::env::var(PART).as_deref() {
            Ok("thread") => {
                let thread = std::thread::spawn(|| {
                    let _vital = Vital("a thread");
                    panic!("a bug");
                });
                drop(thread.join());
            }
            Ok(_) => {
                let main = async |_| {
                    spawn_vital::<()>("a task", async { panic!("a bug") });
                    tokio::time::sleep(std::time::Duration::from_millis(1)).await;
                    Ok(())
                };
                run(main).unwrap();
            }
            Err(_) => {
                for part in ["thread", "task"] {
                    let mut own = std::process::Command::new(std::env::current_exe().unwrap());
                    let ended = own.arg("a_vital_thread_or_task").env(PART, part).output().unwrap();
                    assert_eq!(ended.status.code(), Some(1), "{ended:?}");
                }
            }
        }
    }
}
