//! Which GPUs are unhealthy. One instance watches them and keeps the list; every instance reads it.

mod report;
mod tracker;
mod watcher;
mod xid_log;

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

pub use report::report;
use tokio::sync::watch;
pub use watcher::Watcher;

use crate::faults::Faults;

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

/// The faults, on disk and for this process's tasks.
pub struct FaultList {
    path: PathBuf,
    faults: watch::Sender<Faults>,
    is_saved: bool,
}

impl FaultList {
    pub fn open(path: PathBuf) -> Self {
        let fault_list = Self { path, faults: watch::Sender::default(), is_saved: true };
        let _ = fault_list.load();
        fault_list
    }

    pub fn faults(&self) -> watch::Receiver<Faults> {
        self.faults.subscribe()
    }

    /// Whether the instance that watches has found any.
    pub fn has_stored_faults(&self) -> bool {
        let _ = self.load();
        self.faults.borrow().iter().next().is_some()
    }

    /// Keeps up with the instance that watches.
    pub async fn follow(&self) -> Infallible {
        loop {
            tokio::time::sleep(FOLLOW_INTERVAL).await;
            let _ = self.load();
        }
    }

    fn load(&self) -> std::io::Result<()> {
        let stored = match std::fs::read(&self.path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Faults::default(),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        self.faults.send_if_modified(|known| std::mem::replace(known, stored) != *known);
        Ok(())
    }

    /// The change takes effect even on a full disk, and each later call tries again to save it.
    fn store(&mut self, faults: &Faults) {
        let was_saved = self.is_saved;
        if *self.faults.borrow() == *faults && was_saved {
            return;
        }
        let save = || crate::claims::replace(&self.path, &serde_json::to_vec(faults)?, true);
        let saved = save();
        if let Some(cause) = saved.as_ref().err().filter(|_| was_saved) {
            tracing::warn!("cannot save the faults in {}: {cause}", self.path.display());
        }
        self.is_saved = saved.is_ok();
        self.faults.send_if_modified(|known| std::mem::replace(known, faults.clone()) != *known);
    }
}
