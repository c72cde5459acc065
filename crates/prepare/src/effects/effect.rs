//! The steps of one effect. Each has a default that does nothing.
//!
//! The caller writes the record and takes the locks. Every step may be repeated, after a kill at any point.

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
    /// Without the driver, the janitor does the rest later.
    IfPresent,
    /// Without the driver, the release stays pending.
    Required,
}

pub enum Readiness {
    Ready,
    /// It is under way, and has this error if it takes too long.
    Starting(Error),
    /// It has failed, and is tried again while the prepare waits.
    Failing(Error),
}

#[expect(unused_variables, reason = "the defaults' parameters have their names for the reader")]
pub trait Effect: Sync {
    /// Notes in a new claim's devices what its configs ask of this effect. It must not touch the node.
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        Ok(())
    }

    /// A prepare's last check before the record is written, with the GPUs locked. It may complete the record.
    fn admit(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(())
    }

    /// Changes the node, with the record written and the GPUs locked. It also runs after a reload of the driver.
    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error>;

    /// Whether containers can start. A prepare polls this after `apply`, with no GPU locked.
    fn readiness(&self, context: &Context, record: &Record) -> Result<Readiness, Error> {
        Ok(Readiness::Ready)
    }

    /// Adds what a container needs with this device.
    fn cdi_edits(&self, device: &HeldDevice, edits: &mut ContainerEdits) {}

    /// The arguments of a hook that each container of the claim needs once.
    fn hook_arguments(&self, record: &Record) -> Option<Vec<String>> {
        None
    }

    /// Repairs what may get lost while the claim stays prepared. It locks the GPUs itself, if it has work.
    fn maintain(&self, context: &Context, record: &Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(())
    }

    /// Whether the claim has something that follows all holders of its GPUs. It then stops counting as a holder
    /// before anything is undone.
    fn is_shared(&self, context: &Context, record: &Record) -> bool {
        false
    }

    /// Undoes what is shared and needs no driver, with the GPUs locked.
    fn detach(&self, context: &Context, record: &Record) -> Result<(), Error> {
        Ok(())
    }

    fn undo_needs(&self, context: &Context, record: &Record) -> DriverNeed {
        DriverNeed::None
    }

    /// Undoes the rest, with the GPUs locked. It runs if any effect needs the driver, and also if another has failed.
    fn undo(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(())
    }

    /// Undoes what no record has any more. The janitor runs this once a minute, with no lock.
    fn sweep(&self, context: &Context, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        Ok(())
    }
}
