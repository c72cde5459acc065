//! What the plugin's own state adds to a look at the GPUs.
//!
//! ```text
//! mig/<GPU UUID>        an empty file: this driver has put the GPU into MIG mode
//! mig/<GPU UUID>.fixed  the boot in which the GPU refused to change its mode without a reset
//! mig/changes           differs after each partition that it destroys, and each switch back
//! ```

use std::fs::{self, File};

use super::ledger::{at, remove, sync_parent};
use super::record::Stage;
use super::{Ledger, StateError};
use crate::devices::is_on;
use crate::node::Node;

impl Ledger {
    /// Completes a look. The result is sound only if [`Ledger::partition_changes`] is the same before the
    /// look and after this: otherwise an instance of ours could pass for someone else's.
    pub fn complete(&self, mut node: Node) -> Result<Node, StateError> {
        for gpu in &mut node.inventory.gpus {
            let fixed_in = fs::read_to_string(self.directory.join(format!("mig/{}.fixed", gpu.uuid)));
            gpu.mig.switchable &= !fixed_in.is_ok_and(|boot_id| boot_id == node.boot_id);
            for mut record in self.holders(&gpu.uuid)?.into_iter().filter_map(|uid| self.read(&uid).ok()?) {
                record.enter_boot(&node.boot_id);
                for device in record.owned().filter(|device| device.uuid == gpu.uuid) {
                    let made = device.on_demand().filter(|(_, on_demand)| on_demand.stage != Stage::Absent);
                    node.holdings.made.extend(made.map(|(placement, _)| (gpu.uuid.clone(), placement)));
                    node.holdings.renamed.extend((!is_on(&device.name, gpu)).then(|| gpu.uuid.clone()));
                }
            }
        }
        Ok(node)
    }

    pub fn note_mode_is_fixed(&self, gpu: &str, boot_id: &str) -> Result<(), StateError> {
        let path = self.directory.join(format!("mig/{gpu}.fixed"));
        fs::write(&path, boot_id).map_err(at(&path))?;
        self.note_partition_change()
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

    /// A value that [`note_partition_change`](Self::note_partition_change) alters, in any process.
    pub fn partition_changes(&self) -> Vec<u8> {
        fs::read(self.directory.join("mig/changes")).unwrap_or_default()
    }

    pub fn note_partition_change(&self) -> Result<(), StateError> {
        let path = self.directory.join("mig/changes");
        fs::write(&path, format!("{:?}", std::time::SystemTime::now())).map_err(at(&path))
    }
}
