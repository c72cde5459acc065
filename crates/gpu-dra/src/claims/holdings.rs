//! What the records say about the GPUs of one look at the node.

use nvidia::Inventory;

use super::record::Stage;
use super::{Ledger, StateError};
use crate::devices::{Holdings, is_on};

impl Ledger {
    /// To be read after the look. It fits that look only if [`Ledger::partition_changes`] is the same
    /// before the one and after the other: otherwise an instance of ours could pass for someone else's.
    pub fn holdings(&self, inventory: &Inventory) -> Result<Holdings, StateError> {
        let mut holdings = Holdings::default();
        for gpu in &inventory.gpus {
            let records = self.holders(&gpu.uuid)?.into_iter().filter_map(|uid| self.read(&uid).ok()?);
            for device in
                records.flat_map(|record| record.devices).filter(|d| d.uuid == gpu.uuid && !d.admin_access)
            {
                let made = device.on_demand().filter(|(_, on_demand)| on_demand.stage != Stage::Absent);
                holdings.made.extend(made.map(|(placement, _)| (gpu.uuid.clone(), placement)));
                holdings.renamed.extend((!is_on(&device.name, gpu)).then(|| gpu.uuid.clone()));
            }
        }
        Ok(holdings)
    }
}
