//! The store's promises, on a real directory: no device has two owners, and no record is lost.

mod claims;
mod gpus;

use model::DriverName;
use model::record::{HeldDevice, Record};
use tempfile::TempDir;

use crate::Store;

fn new_store() -> (TempDir, Store) {
    let plugins = tempfile::tempdir().unwrap();
    let store = Store::new(plugins.path(), DriverName("d"));
    store.create().unwrap();
    (plugins, store)
}

fn whole(gpu: &str) -> HeldDevice {
    HeldDevice { name: gpu.to_lowercase(), uuid: gpu.into(), ..Default::default() }
}

fn record(uid: &str, gpus: &[&str]) -> Record {
    Record::new(uid, "boot", gpus.iter().map(|gpu| whole(gpu)).collect())
}
