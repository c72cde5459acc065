//! The faults, on disk and for this process's tasks.

use std::convert::Infallible;
use std::time::Duration;

use model::faults::Faults;
use store::StoredFile;
use tokio::sync::watch;

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

pub struct FaultList {
    file: StoredFile<Faults>,
    faults: watch::Sender<Faults>,
    pub(super) is_saved: bool,
}

impl FaultList {
    pub fn open(file: StoredFile<Faults>) -> Self {
        let fault_list = Self { file, faults: watch::Sender::default(), is_saved: true };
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

    pub(super) fn load(&self) -> Result<(), store::Error> {
        let stored = self.file.read()?.unwrap_or_default();
        self.faults.send_if_modified(|known| std::mem::replace(known, stored) != *known);
        Ok(())
    }

    /// The change takes effect even on a full disk, and each later call tries again to save it.
    pub(super) fn store(&mut self, faults: &Faults) {
        let was_saved = self.is_saved;
        if *self.faults.borrow() == *faults && was_saved {
            return;
        }
        let saved = self.file.write(faults);
        if let Some(cause) = saved.as_ref().err().filter(|_| was_saved) {
            tracing::warn!("cannot save the faults: {cause}");
        }
        self.is_saved = saved.is_ok();
        self.faults.send_if_modified(|known| std::mem::replace(known, faults.clone()) != *known);
    }
}
