//! Keeps a claim waiting while its device has leftovers from earlier users.

use model::record::{HeldDevice, Record};
use node::NodeSnapshot;

use super::effect::Effect;
use crate::context::Context;
use crate::error::{Error, Unusable};
use crate::hand_over::leftovers_before_prepare;

pub struct CleanGpu;

impl Effect for CleanGpu {
    fn admit(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        for device in record.owned().filter(|device| device.kind.is_for_cuda()) {
            if let Some(cause) = obstacle(context, device, node)? {
                return Err(Unusable::NotNow(device.name.clone(), cause).into());
            }
        }
        Ok(())
    }

    /// A claim that never had a pod can't have left anything behind.
    fn on_release(&self, context: &Context, record: &Record) {
        if context.policy.checks_hand_over && context.containers.may_have_pods(record) {
            for device in record.owned().filter(|device| device.kind.is_for_cuda()) {
                // A full disk must not keep a pod terminating. The regular sample then finds any process.
                let added = context.store.hand_overs.add_release(&device.uuid, &record.uid);
                added.unwrap_or_else(|cause| {
                    tracing::warn!("cannot schedule the check of {}: {cause}", device.name)
                });
            }
        }
    }
}

fn obstacle(context: &Context, device: &HeldDevice, node: &NodeSnapshot) -> Result<Option<String>, Error> {
    // Only a claim that tolerates a fault gets this far with one, and it is there to diagnose the GPU as it is.
    let is_faulty = context.faults.borrow().at(&device.location()).next().is_some();
    match node.inventory.gpu(&device.uuid).filter(|_| context.policy.checks_hand_over && !is_faulty) {
        Some(gpu) => Ok(leftovers_before_prepare(context, node, gpu, &device.location())?),
        None => Ok(None),
    }
}
