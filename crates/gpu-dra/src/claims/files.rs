//! A claim's record and its CDI specs, kept in step.

use std::sync::Arc;

use cdi::SpecDir;

use super::partitions::Partitioner;
use super::record::Unreadable;
use super::{Ledger, Record, StateError};
use crate::node::{DeviceNode, Node};
use crate::specs::{self, BaseSpec};

/// The caller holds the claim's lock.
pub struct ClaimFiles {
    pub ledger: Ledger,
    pub specs: SpecDir,
    pub base: BaseSpec,
    pub kernel: nvidia::Kernel,
}

impl ClaimFiles {
    /// Every step is repeated each time, which mends whatever a kill or a reboot left undone.
    pub(super) fn prepare(&self, mut record: Record, node: &Arc<Node>) -> Result<(), StateError> {
        let gpus = self.ledger.acquire(&record)?;
        Partitioner::new(&self.ledger, &self.kernel, node).realise(&mut record)?;
        drop(gpus);
        for (channel, all) in record.channels().zip(node.inventory.channels.into_iter().cycle()) {
            let made = node.make_in_dev_root(&DeviceNode::channel(all.major, channel.number), &self.kernel);
            made.into_iter().for_each(|failure| tracing::warn!("{failure}"));
        }
        self.base.sync(node)?;
        self.write_spec(&record)
    }

    /// `node` may be `None` for a record with nothing to undo.
    pub(super) fn unprepare(
        &self,
        uid: &str,
        mut record: Option<Record>,
        node: Option<&Node>,
    ) -> Result<(), StateError> {
        // First, so that no container can start on what is about to go.
        self.specs.remove(&specs::claim::file_name(uid))?;
        if let Some((record, node)) = record.as_mut().zip(node) {
            let _gpus = self.ledger.lock_gpus(record)?;
            Partitioner::new(&self.ledger, &self.kernel, node).undo(record, &record.on_demand())?;
        }
        self.ledger.release(uid, record.as_ref())
    }

    /// Writes a prepared claim's spec again, since the kubelet won't ask before a container restarts.
    /// Takes the claim's lock; if that is held, its holder sees to the spec.
    pub fn restore_spec(&self, uid: &str) -> Result<(), StateError> {
        let Some(_lock) = self.ledger.try_lock_claim(uid)? else { return Ok(()) };
        match self.ledger.read(uid)? {
            // After a reboot the kubelet does ask, and the hardware has to be checked first.
            Some(record) if record.boot_id == self.boot_id() => self.write_spec(&record),
            _ => Ok(()),
        }
    }

    fn write_spec(&self, record: &Record) -> Result<(), StateError> {
        Ok(self.specs.write(&specs::claim::file_name(&record.uid), &specs::claim::spec(record)).map(drop)?)
    }

    /// A damaged record counts as none: the claim and the index still tell all that it did.
    pub(super) fn usable_record(&self, uid: &str) -> Result<Option<Record>, StateError> {
        match self.ledger.read(uid) {
            Err(error @ StateError::Record(_, Unreadable::Damaged(_))) => {
                tracing::warn!("{error}; going on without it");
                Ok(None)
            }
            other => other,
        }
    }

    pub(super) fn boot_id(&self) -> String {
        self.kernel.boot_id().unwrap_or_default()
    }
}
