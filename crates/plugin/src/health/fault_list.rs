//! Stores the GPU faults on disk, and shares them with this process's tasks.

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

    /// Whether the file lists any fault. The plugin instance that watches the GPUs writes it.
    pub fn has_stored_faults(&self) -> bool {
        let _ = self.load();
        self.faults.borrow().iter().next().is_some()
    }

    /// Reloads the file regularly, for use while another plugin instance watches the GPUs.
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

    /// Shares and saves the faults. They take effect even if the write fails, and each later call retries the write.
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
