//! The GPUs on which CUDA can't start, because of their NVLink fabric.

use std::collections::BTreeMap;

use nvidia::{Gpu, Inventory, Unregistered};

use crate::cli::NodeOptions;
use crate::host::shares_nvswitches;

/// The cause and the fix for each, by UUID.
pub fn unregistered(inventory: &Inventory, options: &NodeOptions) -> BTreeMap<String, String> {
    let [proc, root] = ["/proc", "/"].map(|path| options.through_host_root(path.as_ref()));
    let is_starting = |gpu: &&Gpu| gpu.unregistered == Some(Unregistered::Starting);
    let waiting_is_usual = inventory.gpus.iter().any(|gpu| is_starting(&gpu))
        && shares_nvswitches(&proc, &[options.driver_root(), root]);
    let describe = |gpu: &Gpu| {
        let cause = gpu.unregistered.as_ref()?;
        Some((
            gpu.uuid.clone(),
            format!("{cause}, and until it has, CUDA fails with error 802. Check nvidia-fabricmanager"),
        ))
    };
    inventory.gpus.iter().filter(|gpu| !(waiting_is_usual && is_starting(gpu))).filter_map(describe).collect()
}
