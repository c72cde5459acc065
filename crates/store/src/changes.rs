//! `mig/changes` tells every plugin pod that the published devices have changed, where no file of the kernel shows it.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use tokio::sync::watch;

#[derive(Clone)]
pub struct Changes {
    pub(crate) path: PathBuf,
    pub(crate) own: watch::Sender<()>,
}

impl Changes {
    /// On a full disk the write fails, but still moves the file's time.
    pub fn note(&self) {
        let _ = fs::write(&self.path, format!("{:?}", SystemTime::now()));
        self.own.send_replace(());
    }

    /// A value that differs after [`Self::note`] in any process.
    pub fn latest(&self) -> (Vec<u8>, Option<SystemTime>) {
        (fs::read(&self.path).unwrap_or_default(), self.path.metadata().and_then(|file| file.modified()).ok())
    }

    /// Tells at once of the changes that this process makes.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.own.subscribe()
    }
}
