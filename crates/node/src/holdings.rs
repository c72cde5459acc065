//! What the claims' records add to a scan of the GPUs.

use model::devices::{DeviceLocation, gpu_name, is_on};
use model::record::Stage;
use store::Store;

use crate::snapshot::NodeSnapshot;

/// Adds what claims hold to a snapshot. The result is valid only if the store's latest change is the same before the
/// scan and after this call. Otherwise a GPU instance that was created for a claim could be mistaken for someone
/// else's.
pub fn add_holdings(store: &Store, mut node: NodeSnapshot) -> Result<NodeSnapshot, store::Error> {
    for gpu in node.inventory.gpus.iter_mut().chain(&mut node.unresponsive) {
        gpu.mig.switchable &= !store.mig_modes.is_fixed(&gpu.uuid, &node.boot_id);
        if let Some(unclean) =
            store.hand_overs.get(&gpu.uuid, &node.driver_load).filter(|state| state.is_withdrawn)
        {
            node.holdings.withheld.extend(unclean.leftovers.into_iter().map(|leftover| leftover.location));
        }
        for record in store.claims.read_holders(&gpu.uuid)? {
            let mut record = match record {
                Ok(record) => record,
                Err(cause) => {
                    node.holdings.withheld.push(DeviceLocation::whole(&gpu.uuid));
                    node.holdings.unreadable.push(format!("{} is not published: {cause}", gpu_name(gpu)));
                    continue;
                }
            };
            record.enter_boot(&node.boot_id);
            let (holdings, is_release_pending) =
                (&mut node.holdings, store.pending_releases.contains(&record.uid));
            for device in record.owned().filter(|device| device.uuid == gpu.uuid) {
                let made = device.on_demand().filter(|(_, on_demand)| on_demand.stage != Stage::Absent);
                holdings.made.extend(made.map(|(placement, _)| (gpu.uuid.clone(), placement)));
                if record.withheld {
                    holdings.withheld.push(DeviceLocation::whole(&gpu.uuid));
                } else if is_release_pending || has_older_name(&device.name) {
                    holdings.withheld.push(device.location());
                } else if !record.salvaged && device.kind.is_for_cuda() && !is_on(&device.name, gpu) {
                    holdings.renamed.insert(gpu.uuid.clone());
                }
            }
        }
    }
    Ok(node)
}

/// Whether the name has the form `gpu-0-mig-19-0-1`, which the Go driver used up to v25.8. The scheduler would consider
/// such a partition free under its current name.
fn has_older_name(device: &str) -> bool {
    device
        .split_once("-mig-")
        .is_some_and(|(_, shape)| shape.split('-').all(|part| part.parse::<u32>().is_ok()))
}
