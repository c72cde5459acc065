//! What the plugin's own state adds to a look at the GPUs.
//!
//! ```text
//! mig/<GPU UUID>        an empty file: this driver has put the GPU into MIG mode
//! mig/<GPU UUID>.fixed  the boot in which the GPU refused to change its mode without a reset
//! mig/changes           differs after each change to what is published that no file of the kernel's shows
//! ```

use std::fs::{self, File};
use std::time::SystemTime;

use tokio::sync::watch;

use super::ledger::{at, remove, sync_parent};
use super::record::Stage;
use super::{Ledger, StateError};
use crate::devices::{DeviceLocation, gpu_name, is_on};
use crate::node::NodeSnapshot;

impl Ledger {
    /// Completes a look. The result is sound only if [`Ledger::changes`] is the same before the
    /// look and after this: otherwise an instance of ours could pass for someone else's.
    pub fn complete(&self, mut node: NodeSnapshot) -> Result<NodeSnapshot, StateError> {
        for gpu in node.inventory.gpus.iter_mut().chain(&mut node.unresponsive) {
            let fixed_in = fs::read_to_string(self.directory.join(format!("mig/{}.fixed", gpu.uuid)));
            gpu.mig.switchable &= !fixed_in.is_ok_and(|boot_id| boot_id == node.boot_id);
            for record in self.read_holders(&gpu.uuid)? {
                let mut record = match record {
                    Ok(record) => record,
                    Err(cause) => {
                        node.holdings.withheld.push(DeviceLocation::whole(&gpu.uuid));
                        node.holdings.unreadable.push(format!("{} is not offered: {cause}", gpu_name(gpu)));
                        continue;
                    }
                };
                record.enter_boot(&node.boot_id);
                let (holdings, is_ended) = (&mut node.holdings, self.is_ended(&record.uid));
                for device in record.owned().filter(|device| device.uuid == gpu.uuid) {
                    let made = device.on_demand().filter(|(_, on_demand)| on_demand.stage != Stage::Absent);
                    holdings.made.extend(made.map(|(placement, _)| (gpu.uuid.clone(), placement)));
                    if record.withheld {
                        holdings.withheld.push(DeviceLocation::whole(&gpu.uuid));
                    } else if is_ended || has_older_name(&device.name) {
                        holdings.withheld.push(device.location());
                    } else if !record.salvaged && !is_on(&device.name, gpu) {
                        holdings.renamed.insert(gpu.uuid.clone());
                    }
                }
            }
        }
        Ok(node)
    }

    pub fn note_mode_is_fixed(&self, gpu: &str, boot_id: &str) -> Result<(), StateError> {
        let path = self.directory.join(format!("mig/{gpu}.fixed"));
        fs::write(&path, boot_id).map_err(at(&path))?;
        self.note_change();
        Ok(())
    }

    /// Whether this driver has put the GPU into MIG mode, and not seen it leave.
    pub fn mode_is_ours(&self, gpu: &str) -> bool {
        self.directory.join("mig").join(gpu).try_exists().unwrap_or(true)
    }

    pub fn set_mode_is_ours(&self, gpu: &str, is_ours: bool) -> Result<(), StateError> {
        let mark = self.directory.join("mig").join(gpu);
        if is_ours {
            File::create(&mark).and_then(|_| sync_parent(&mark)).map_err(at(&mark))
        } else {
            remove(&mark)
        }
    }

    /// A value that [`note_change`](Self::note_change) alters, in any process.
    pub fn changes(&self) -> (Vec<u8>, Option<SystemTime>) {
        let path = self.directory.join("mig/changes");
        (fs::read(&path).unwrap_or_default(), path.metadata().and_then(|file| file.modified()).ok())
    }

    /// Tells at once of those that this process makes.
    pub fn own_changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// On a full disk the write fails, but still moves the file's time.
    pub fn note_change(&self) {
        let _ = fs::write(self.directory.join("mig/changes"), format!("{:?}", SystemTime::now()));
        self.changed.send_replace(());
    }
}

/// Up to v25.8 the Go driver named a partition as in `gpu-0-mig-19-0-1`. The scheduler takes its present name for free.
fn has_older_name(device: &str) -> bool {
    device
        .split_once("-mig-")
        .is_some_and(|(_, shape)| shape.split('-').all(|part| part.parse::<u32>().is_ok()))
}
