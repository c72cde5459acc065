//! The file `mig/changes` tells every plugin pod about changes to the published devices that no kernel file reveals.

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
    /// Signals a change. On a full disk the write fails, but still updates the file's modification time.
    pub fn note(&self) {
        let _ = fs::write(&self.path, format!("{:?}", SystemTime::now()));
        self.own.send_replace(());
    }

    /// Returns a value that changes whenever any process calls [`Self::note`].
    pub fn latest(&self) -> (Vec<u8>, Option<SystemTime>) {
        (fs::read(&self.path).unwrap_or_default(), self.path.metadata().and_then(|file| file.modified()).ok())
    }

    /// Notifies the receiver immediately of changes, but only of those that this process makes.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.own.subscribe()
    }
}
