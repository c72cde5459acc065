//! The GPUs on which CUDA can't start, because of their NVLink fabric.

use std::collections::BTreeMap;

use driver_volume::Stamp;
use nvidia::{Gpu, Inventory, Unregistered};

use crate::host::Host;
use crate::host::fabric_manager;

const NO_MANAGER: &str = "the node has NVSwitches, but nv-fabricmanager is not running";

/// The cause and the fix for each such GPU, by UUID. If the answer depends on the fabric manager's process, that
/// process is added to `stamp`.
pub fn unregistered(inventory: &Inventory, host: &Host, stamp: &mut Stamp) -> BTreeMap<String, String> {
    let [proc, root] = ["/proc", "/"].map(|path| host.through_host_root(path.as_ref()));
    let is_starting = |gpu: &Gpu| gpu.unregistered == Some(Unregistered::Starting);
    let waiting_is_usual = inventory.gpus.iter().any(is_starting)
        && fabric_manager::shares_nvswitches(&proc, &[host.driver_root.clone(), root]);
    // Before Hopper, NVML has no fabric state. MIG mode turns a GPU's NVLinks off.
    let has_no_state = |gpu: &Gpu| !gpu.has_fabric && !gpu.mig.enabled;
    let lacks_manager = inventory.gpus.iter().any(has_no_state)
        && host.kernel().has_nvswitches()
        && fabric_manager::process(&proc).map(|process| stamp.add(process)).is_none();
    let describe = |gpu: &Gpu| {
        let cause = match &gpu.unregistered {
            Some(_) if waiting_is_usual && is_starting(gpu) => return None,
            Some(cause) => cause.to_string(),
            None => (lacks_manager && has_no_state(gpu)).then_some(NO_MANAGER)?.into(),
        };
        Some((gpu.uuid.clone(), format!("{cause}, so CUDA fails with error 802. Check nvidia-fabricmanager")))
    };
    inventory.gpus.iter().filter_map(describe).collect()
}
