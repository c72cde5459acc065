//! Which processes have NVML initialised, and which have each GPU open. The first keep the module from being
//! unloaded. The second keep their GPU awake, and block a change of its MIG mode.
//!
//! Each holds shared locks on files of the node, which the kernel drops when it dies.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::model::identity::View;
use crate::model::state::{CLIENTS, HOLDERS, OPENED};

static ATTACHMENT: Mutex<Option<File>> = Mutex::new(None);
/// By index.
static OPEN_GPUS: Mutex<BTreeMap<usize, File>> = Mutex::new(BTreeMap::new());
static WAKING: Mutex<()> = Mutex::new(());

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn attach(view: &View) {
    let file = view.root.as_ref().and_then(|root| File::open(root.join(CLIENTS)).ok());
    *locked(&ATTACHMENT) = file.filter(|file| file.lock_shared().is_ok());
}

pub fn open(view: &View, gpu: usize) {
    let Some(root) = &view.root else { return };
    // Lets a test see which GPUs a program leaves alone.
    let mark = root.join(format!("{OPENED}/{gpu}"));
    if !mark.exists() {
        let _ = std::fs::create_dir_all(root.join(OPENED)).and_then(|()| File::create(mark));
    }
    if locked(&OPEN_GPUS).contains_key(&gpu) {
        return;
    }
    let Ok(file) = File::open(root.join(format!("{HOLDERS}/{gpu}"))) else { return };
    crate::latency::wait_for_change(view, gpu);
    if view.state.latency.wake_ms > 0 && file.try_lock().is_ok() {
        let _one_at_a_time = locked(&WAKING);
        std::thread::sleep(Duration::from_millis(view.state.latency.wake_ms.into()));
    }
    if file.lock_shared().is_ok() {
        locked(&OPEN_GPUS).insert(gpu, file);
    }
}

pub fn detach() {
    *locked(&ATTACHMENT) = None;
    locked(&OPEN_GPUS).clear();
}

pub fn is_alone_on(gpu: usize) -> bool {
    let is_alone = |file: &File| file.try_lock().is_ok() & file.lock_shared().is_ok();
    locked(&OPEN_GPUS).get(&gpu).is_some_and(is_alone)
}
