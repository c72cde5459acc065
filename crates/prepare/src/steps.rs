//! The steps that prepare and release one claim, ordered so that a kill at any point is safe. They may block.
//!
//! Unless a function says otherwise, the caller holds the claim's lock.

use std::sync::Arc;

use model::record::{HeldDevice, Record};
use node::NodeSnapshot;
use store::Unreadable;

use crate::claim_spec;
use crate::context::Context;
use crate::effects::EFFECTS;
use crate::error::{Error, Unusable};

/// Prepares the claim. Every call repeats every step, which completes whatever a kill or a reboot left undone.
/// `node` may be `None` if the claim has only VFIO devices.
pub fn prepare(
    context: &Context,
    record: &mut Record,
    node: Option<&Arc<NodeSnapshot>>,
) -> Result<(), Error> {
    if record.withheld {
        return Ok(());
    }
    let gpus = context.store.claims.lock_if_free(record)?;
    // This comes before the record is written, because a reset does not end while a record holds its GPU.
    if let Some(device) = device_in_reset(context, record, node.map(Arc::as_ref))? {
        return Err(Unusable::NotNow(device.name.clone(), "its GPU is being reset".into()).into());
    }
    if let Some(node) = node {
        if record.needs_set_up() {
            record.driver_load.clone_from(&node.driver_load);
        }
        EFFECTS.iter().try_for_each(|effect| effect.admit(context, record, node))?;
        record_and_apply(context, record, node)?;
        drop(gpus);
        context.base.sync_for(record, node)?;
    } else {
        context.store.claims.write(record)?;
        EFFECTS.iter().try_for_each(|effect| effect.apply_without_driver(context, record))?;
    }
    // An unprepare may have timed out during the steps above, and left a pending release.
    if context.store.pending_releases.contains(&record.uid) {
        return Err(Error::Unprepared);
    }
    claim_spec::write(context, record, node.map(Arc::as_ref))
}

/// The first of the claim's devices whose GPU is being reset. The caller also holds the GPUs' locks.
fn device_in_reset<'a>(
    context: &Context,
    record: &'a Record,
    node: Option<&NodeSnapshot>,
) -> Result<Option<&'a HeldDevice>, Error> {
    for device in record.owned() {
        if context.is_in_reset(&device.uuid, node)? {
            return Ok(Some(device));
        }
    }
    Ok(None)
}

/// Writes the record and applies the effects. The caller also holds the GPUs' locks.
fn record_and_apply(context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
    context.store.claims.write(record)?;
    EFFECTS.iter().try_for_each(|effect| effect.apply(context, record, node))
}

/// Stops counting the claim as a holder. This is the first step of a release if any effect needs it.
pub fn detach(context: &Context, record: &Record) -> Result<(), Error> {
    claim_spec::remove(context, &record.uid)?;
    context.store.pending_releases.add(&record.uid)?;
    let _gpus = context.store.claims.lock_gpus(record)?;
    EFFECTS.iter().rev().try_for_each(|effect| effect.detach(context, record))
}

/// Undoes the effects and removes the claim's record. `node` may be `None` if no effect needs the driver.
pub fn release(
    context: &Context,
    uid: &str,
    mut record: Option<Record>,
    node: Option<&NodeSnapshot>,
) -> Result<(), Error> {
    let store = &context.store;
    // Remove the spec first, so that no container can start on a device that is about to be released.
    claim_spec::remove(context, uid)?;
    if let Some((record, node)) = record.as_mut().zip(node) {
        let _gpus = store.claims.lock_gpus(record)?;
        // The restore after the reset would bring this claim's settings back.
        if let Some(device) = device_in_reset(context, record, Some(node))? {
            return Err(Error::Gpu(format!("the GPU of {} is being reset", device.name).into()));
        }
        let undone = Vec::from_iter(EFFECTS.iter().rev().map(|effect| effect.undo(context, record, node)));
        // The first effect's error is reported, because a busy partition must make the release pending.
        undone.into_iter().rev().collect::<Result<(), _>>()?;
    }
    if let Some(record) = &record {
        EFFECTS.iter().for_each(|effect| effect.on_release(context, record));
    }
    store.claims.release(uid, record.as_ref())?;
    if store.pending_releases.remove(uid)? || record.is_some_and(|record| record.is_adopted()) {
        store.changes.note();
    }
    Ok(())
}

/// Leaves a release for the janitor to finish. This does not need the claim's lock, which a hung call may hold.
pub fn defer_release(context: &Context, uid: &str) -> Result<(), Error> {
    claim_spec::remove(context, uid)?;
    context.store.pending_releases.add(uid)?;
    context.store.changes.note();
    Ok(())
}

/// Repairs a prepared claim's record, spec and effects, since the kubelet does not prepare again before a container
/// restarts. Takes the claim's lock itself, and returns false if the lock is held.
pub fn restore(context: &Context, uid: &str, node: Option<&NodeSnapshot>) -> Result<bool, Error> {
    let Some(_lock) = context.store.locks.try_claim(uid)? else { return Ok(false) };
    restore_locked(context, uid, node).map(|()| true)
}

fn restore_locked(context: &Context, uid: &str, node: Option<&NodeSnapshot>) -> Result<(), Error> {
    let is_release_pending = || context.store.pending_releases.contains(uid);
    let Some(mut record) = repaired_record(context, uid)? else { return Ok(()) };
    // After a reboot the kubelet does prepare again, and that prepare has to check the hardware first.
    if record.boot_id != context.boot_id() || is_release_pending() {
        return Ok(());
    }
    node.map_or(Ok(()), |node| reapply_after_driver_reload(context, &mut record, node))?;
    // An unprepare may have timed out during the step above, and left a pending release.
    if !record.is_complete() || is_release_pending() {
        return Ok(());
    }
    context.store.claims.refresh_copy(&record);
    claim_spec::write(context, &record, node)?;
    EFFECTS.iter().try_for_each(|effect| effect.maintain(context, &record, node))
}

/// Applies the claim's effects again after a driver reload. The driver can be reloaded under a pod whose containers
/// don't have it open, and the kubelet does not prepare again.
fn reapply_after_driver_reload(
    context: &Context,
    record: &mut Record,
    node: &NodeSnapshot,
) -> Result<(), Error> {
    let is_behind = record.needs_set_up() && !record.withheld && record.driver_load != node.driver_load;
    if !is_behind || node.driver_load != context.kernel.driver_load() {
        return Ok(());
    }
    let _gpus = context.store.claims.lock_if_free(record)?;
    record_and_apply(context, record, node)?;
    record.driver_load.clone_from(&node.driver_load);
    Ok(context.store.claims.write_record(record)?)
}

/// Reads the claim's record. A damaged record is set aside, and replaced by what can be salvaged.
pub fn repaired_record(Context { store, events, .. }: &Context, uid: &str) -> Result<Option<Record>, Error> {
    let damage = match store.claims.read_as_stored(uid) {
        Err(store::Error::Record(_, damage @ Unreadable::Damaged(_))) => damage,
        other => return Ok(other?),
    };
    let record = store.claims.salvage(uid)?;
    let remedy = match record.salvaged {
        false => "its copy takes its place",
        true => "it has no copy, so all of its GPUs count as held until the claim ends",
    };
    // On a full disk the damaged file stays, and every reader salvages it again.
    let stored =
        store.claims.set_aside(uid).and_then(|place| store.claims.write_record(&record).map(|()| place));
    let fate = stored
        .map_or_else(|error| error.to_string(), |place| format!("It is set aside as {}", place.display()));
    events.warn(
        "RecordDamaged",
        &format!("the record of claim {}: {damage}; {remedy}. {fate}", record.title()),
    );
    Ok(Some(record))
}
