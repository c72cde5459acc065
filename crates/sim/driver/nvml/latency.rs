//! The time that a MIG change takes, during which the GPU answers nobody else.

use std::fs::File;
use std::time::Duration;

use crate::model::identity::View;
use crate::model::state::CHANGING;

fn lock_file(view: &View, gpu: usize) -> Option<File> {
    let root = view.root.as_ref().filter(|_| view.state.latency.mig_ms > 0)?;
    File::open(root.join(format!("{CHANGING}/{gpu}"))).ok()
}

pub fn spend_on_change(view: &View, gpu: usize) {
    if let Some(_changing) = lock_file(view, gpu).filter(|file| file.lock().is_ok()) {
        std::thread::sleep(Duration::from_millis(view.state.latency.mig_ms.into()));
    }
}

/// Returns whether there was one.
pub fn wait_for_change(view: &View, gpu: usize) -> bool {
    lock_file(view, gpu).is_some_and(|file| file.try_lock_shared().is_err() && file.lock_shared().is_ok())
}
