//! Starts every task and thread, so that none can die unnoticed.
//!
//! A panic in any of them ends the process, so that the kubelet restarts it. Otherwise the probes would keep passing
//! with that part dead. The `clippy.toml` of each crate with background work bans the other ways to spawn.

use std::convert::Infallible;
use std::io;

use futures::future::{FutureExt, LocalBoxFuture, select_all};
use tokio::sync::oneshot;

/// An error that ends a command. Its message already includes its cause.
pub type Fatal = Box<dyn std::error::Error + Send + Sync>;

/// Runs a task in the background.
pub fn spawn<T>(name: &'static str, task: impl Future<Output = T> + Send + 'static) {
    tokio::spawn(async move {
        let _guard = ExitOnPanic(name);
        task.await;
    });
}

/// Runs `work` on a dedicated thread. The process does not wait for that thread when it stops, which suits calls that
/// may hang in the driver. The caller may await the result, or drop the receiver.
pub fn spawn_thread<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<oneshot::Receiver<T>> {
    let (done, result) = oneshot::channel();
    std::thread::Builder::new().name(name.into()).spawn(move || {
        let _guard = ExitOnPanic(name);
        let _unwanted = done.send(work());
    })?;
    Ok(result)
}

/// Tasks that run side by side and stop together, when the group is dropped or one of them fails.
#[derive(Default)]
pub struct Group<'a>(Vec<LocalBoxFuture<'a, Fatal>>);

impl<'a> Group<'a> {
    /// Adds a task that runs until it fails.
    pub fn add(&mut self, name: &'static str, task: impl Future<Output = Result<Infallible, Fatal>> + 'a) {
        self.0.push(task.map(move |Err(cause)| format!("{name} has stopped: {cause}").into()).boxed_local());
    }

    /// Returns the first failure, with its task's name.
    pub async fn run(mut self) -> Fatal {
        self.0.push(std::future::pending().boxed_local());
        select_all(self.0).await.0
    }
}

struct ExitOnPanic(&'static str);

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            tracing::error!("{} has hit a bug, so the process ends", self.0);
            std::process::exit(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_thread_or_task_ends_the_process() {
        const PART: &str = "PANICKING_PART";
        let Ok(part) = std::env::var(PART) else {
            for part in ["thread", "task"] {
                let mut own = std::process::Command::new(std::env::current_exe().unwrap());
                let ended = own.arg("a_panic_in_a_thread_or_task").env(PART, part).output().unwrap();
                assert_eq!(ended.status.code(), Some(1), "{ended:?}");
            }
            return;
        };
        let main = async |_| {
            if part == "thread" {
                spawn_thread::<()>("a thread", || panic!("a bug"))?;
            } else {
                spawn::<()>("a task", async { panic!("a bug") });
            }
            tokio::time::sleep(std::time::Duration::from_secs(60)).await;
            Ok(())
        };
        crate::run(main).unwrap();
    }

    #[test]
    fn a_group_ends_with_the_first_failure_and_names_its_task() {
        let mut group = Group::default();
        group.add("the first", std::future::pending());
        group.add("the second", async { Err("no room".into()) });
        assert_eq!(group.run().now_or_never().unwrap().to_string(), "the second has stopped: no room");
    }
}
