//! The steps of one effect. Every step has a default that does nothing.
//!
//! The caller writes the record and takes the locks. Every step must be safe to repeat after a kill at any point.

use cdi::ContainerEdits;
use model::plan::Draft;
use model::record::{HeldDevice, Record};
use node::NodeSnapshot;

use crate::context::Context;
use crate::error::Error;

/// Whether an undo needs NVIDIA's driver.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriverNeed {
    #[default]
    None,
    /// The undo uses the driver if it is available. Otherwise the janitor does the rest later.
    IfPresent,
    /// The release stays pending until the driver is available.
    Required,
}

pub enum Readiness {
    Ready,
    /// The effect is still starting. The prepare returns this error if that takes too long.
    Starting(Error),
    /// The effect has failed, and is retried while the prepare waits.
    Failing(Error),
}

#[expect(unused_variables, reason = "the defaults' parameters have their names for the reader")]
pub trait Effect: Sync {
    /// Notes in a new claim's devices what the claim's configs ask of this effect. This step must not touch the node.
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        Ok(())
    }

    /// Whether `check` has work for this claim.
    fn needs_check(&self, record: &Record) -> bool {
        false
    }

    /// A check that may be slow. It holds no GPU's lock, the kubelet can cancel it, and it must change nothing.
    fn check(&self, context: &Context, record: &Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(())
    }

    /// The last check before a prepare writes the record. It runs with the GPUs locked, and may add to the record.
    fn admit(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(())
    }

    /// Changes the node, with the record written and the GPUs locked. It also runs after a reload of the driver.
    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(())
    }

    /// Runs instead of `check`, `admit` and `apply` for a claim that has only VFIO devices, if the node has no usable
    /// NVIDIA driver.
    fn apply_without_driver(&self, context: &Context, record: &mut Record) -> Result<(), Error> {
        Ok(())
    }

    /// Whether containers can start. A prepare polls this after `apply`, with no GPU locked.
    fn readiness(&self, context: &Context, record: &Record) -> Result<Readiness, Error> {
        Ok(Readiness::Ready)
    }

    /// Adds what a container needs with this device.
    fn cdi_edits(&self, device: &HeldDevice, edits: &mut ContainerEdits) {}

    /// The arguments of each hook that every container of the claim needs once.
    fn hooks(&self, context: &Context, record: &Record) -> Vec<Vec<String>> {
        Vec::new()
    }

    /// Repairs state that can get lost while the claim stays prepared. This step locks the GPUs itself if it has work.
    fn maintain(&self, context: &Context, record: &Record, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        Ok(())
    }

    /// Whether `detach` has work. If so, the claim's release is recorded as pending before anything is undone, so that
    /// the claim no longer counts as a holder, and its devices are withdrawn.
    fn needs_detach(&self, context: &Context, record: &Record) -> bool {
        false
    }

    /// Undoes what must be undone even without a scan of NVIDIA's driver. It runs with the GPUs locked.
    fn detach(&self, context: &Context, record: &Record) -> Result<(), Error> {
        Ok(())
    }

    fn undo_needs(&self, context: &Context, record: &Record) -> DriverNeed {
        DriverNeed::None
    }

    /// Undoes everything else, with the GPUs locked. It runs if any effect needs the NVIDIA driver, even if another
    /// effect's undo has failed.
    fn undo(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(())
    }

    /// Runs after the undo, just before the record is removed. It holds no GPU's lock, and must be quick.
    fn on_release(&self, context: &Context, record: &Record) {}

    /// Cleans up state that no record refers to any more. The janitor runs this once a minute and when the driver
    /// returns, without holding a lock.
    fn sweep(&self, context: &Context, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        Ok(())
    }
}
