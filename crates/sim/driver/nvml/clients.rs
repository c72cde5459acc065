//! Which processes have NVML initialised. Any other than the caller blocks a MIG mode change.
//!
//! Each holds a shared lock on one file of the node, which the kernel drops when it dies.

use std::fs::File;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::model::identity::View;
use crate::model::state::{CLIENTS, OPENED};

static ATTACHMENT: Mutex<Option<File>> = Mutex::new(None);

fn attachment() -> MutexGuard<'static, Option<File>> {
    ATTACHMENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn attach(view: &View) {
    let file = view.root.as_ref().and_then(|root| File::open(root.join(CLIENTS)).ok());
    *attachment() = file.filter(|file| file.lock_shared().is_ok());
}

/// Lets a test see which GPUs a program leaves alone.
pub fn note_opened(view: &View, gpu: usize) {
    let Some(directory) = view.root.as_ref().map(|root| root.join(OPENED)) else { return };
    let mark = directory.join(gpu.to_string());
    if !mark.exists() {
        let _ = std::fs::create_dir_all(directory).and_then(|()| File::create(mark));
    }
}

pub fn detach() {
    *attachment() = None;
}

pub fn is_alone(view: &View) -> bool {
    let is_alone = attachment().take().is_some_and(|file| file.try_lock().is_ok());
    attach(view);
    is_alone
}
