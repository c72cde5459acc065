//! Passes GPUs through: a prepare binds each to VFIO, and a release resets it and gives it back.
//!
//! The GPU's [`Binding`](model::vfio::Binding) is stored before the first unbind. Each step reads the kernel's state
//! first, so any step may be repeated after a kill.

mod bind;
mod give_back;
mod holders;

use api::Config;
use cdi::ContainerEdits;
use model::plan::Draft;
use model::record::{DeviceKind, HeldDevice, HeldVfio, Record};
use node::NodeSnapshot;
use node::specs::edits;
use node::vfio::RebindError;
use nvidia::PciAddress;

use super::effect::Effect;
use crate::context::Context;
use crate::error::{Error, Unusable};

pub struct Vfio;

impl Effect for Vfio {
    fn plan(&self, _: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        for (device, entry) in draft.devices.iter_mut().zip(draft.configs) {
            if let (DeviceKind::Vfio(vfio), Some(Config::VfioDevice(config))) =
                (&mut device.kind, entry.map(|entry| &entry.config))
            {
                *vfio = HeldVfio::new(vfio.address, *config);
            }
        }
        Ok(())
    }

    /// The index of holders misses a VFIO claim that began before NVML had seen its GPU, or that has lost its record.
    fn admit(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        let bindings = context.store.vfio_bindings.all(|| record.boot_id.clone())?;
        for device in record.owned().filter(|device| device.kind.is_for_cuda()) {
            let address = node.inventory.gpu(&device.uuid).and_then(|gpu| gpu.pci_address);
            if address.is_some_and(|address| bindings.contains_key(&address)) {
                return Err(Unusable::NotNow(
                    device.name.clone(),
                    "its GPU is not yet back from VFIO".into(),
                )
                .into());
            }
        }
        Ok(())
    }

    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        bind::all(context, record, Some(node))
    }

    fn apply_without_driver(&self, context: &Context, record: &mut Record) -> Result<(), Error> {
        bind::all(context, record, None)
    }

    fn cdi_edits(&self, device: &HeldDevice, edits: &mut ContainerEdits) {
        if let Some(vfio) = device.kind.vfio() {
            edits.device_nodes.extend_from_slice(&vfio.nodes);
            edits.env.push(edits::NO_LEGACY_DEVICES.into());
        }
    }

    fn needs_detach(&self, _: &Context, record: &Record) -> bool {
        record.salvaged || record.vfio().next().is_some()
    }

    fn detach(&self, context: &Context, record: &Record) -> Result<(), Error> {
        let mut own = context.store.vfio_bindings.all(|| context.boot_id())?;
        own.retain(|address, binding| {
            binding.claim == record.uid
                || binding.claim.is_empty() && record.vfio().any(|vfio| vfio.address == *address)
        });
        give_back::all(context, own)
    }

    /// Checks the GPUs that could not be checked at their release. Also gives back those whose claims have no record, as
    /// after the Go driver's unfinished prepare.
    fn sweep(&self, context: &Context, _: Option<&NodeSnapshot>) -> Result<(), Error> {
        let store = &context.store;
        // The takeover writes each binding before its claim's record.
        if store.takeover.is_due() {
            return Ok(());
        }
        let mut outcome = Ok(());
        for (address, binding) in store.vfio_bindings.all(|| context.boot_id())? {
            if let Some(_lock) = store.locks.try_claim(&binding.claim)?
                && (binding.is_undone
                    || !(store.claims.has(&binding.claim)
                        || binding.claim.is_empty() && is_in_any_record(context, address)?))
            {
                outcome = outcome.and(give_back::all(context, [(address, binding)].into()));
            }
        }
        outcome
    }
}

fn is_in_any_record(Context { store, .. }: &Context, address: PciAddress) -> Result<bool, Error> {
    let records: Vec<_> =
        store.claims.uids()?.iter().map(|uid| store.claims.read(uid)).collect::<Result<_, _>>()?;
    let may_have_it = |record: &Record| record.salvaged || record.vfio().any(|vfio| vfio.address == address);
    Ok(records.iter().flatten().any(may_have_it))
}

impl From<RebindError> for Error {
    fn from(cause: RebindError) -> Self {
        Self::Gpu(cause.into())
    }
}
