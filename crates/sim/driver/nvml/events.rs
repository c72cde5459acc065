//! Events, and the recovery action.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::abi::{Device, Error, Event, FieldValue, Out, Result};
use crate::doorbell::Doorbell;
use crate::model::events::{self, RECOVERY_ACTION, UNAVAILABLE, XID, has_recovery_action};
use crate::model::state::State;

/// The single-bit and double-bit ECC events, which never fire.
const ECC: u64 = 0x1 | 0x2;
const WHOLE_GPU: u32 = u32::MAX;
const RECOVERY_ACTION_FIELD: u32 = 230;
const UNSIGNED_INT: u32 = 1;

struct EventSet(Mutex<Vec<Subscription>>, Doorbell);

struct Subscription {
    gpu: usize,
    kinds: u64,
    /// How far into the node's events it has been told.
    told: usize,
}

export! {
    fn nvmlEventSetCreate(call, set: Out<Box<EventSet>>) {
        set.set(Box::new(EventSet(Mutex::default(), Doorbell::of(call.node()?.root.as_deref()))))
    }

    fn nvmlEventSetFree(call, set: Option<Box<EventSet>>) {
        call.node()?;
        set.map(drop).ok_or(Error::InvalidArgument)
    }

    fn nvmlDeviceGetSupportedEventTypes(call, device: Device, kinds: Out<u64>) {
        kinds.set(supported(&call.node_of(device)?.state))
    }

    fn nvmlDeviceRegisterEvents(call, device: Device, kinds: u64, set: Option<&EventSet>) {
        let state = call.node_of(device)?.state;
        if kinds & !supported(&state) != 0 {
            return Err(Error::NotSupported);
        }
        subscriptions(set)?.push(Subscription { gpu: device.index(), kinds, told: state.events.len() });
        Ok(())
    }

    fn nvmlEventSetWait_v2(call, set: Option<&EventSet>, event: Out<Event>, milliseconds: u32) {
        let deadline = Instant::now() + Duration::from_millis(milliseconds.into());
        loop {
            let all = call.node()?.state.events.clone();
            if let Some(events::Event { gpu, kind, code, instance }) = next(&mut subscriptions(set)?, &all) {
                let (gpu_instance, compute_instance) = instance.map_or((WHOLE_GPU, WHOLE_GPU), |id| (id, 0));
                return event.set(Event { device: Device::of(gpu), kind, data: code, gpu_instance, compute_instance });
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Error::Timeout)?;
            set.ok_or(Error::InvalidArgument)?.1.wait(left);
        }
    }

    fn nvmlDeviceGetFieldValues(call, device: Device, count: u32, values: *mut FieldValue) {
        let state = call.node_of(device)?.state;
        for at in 0..count as usize {
            // SAFETY: the caller promises `count` values.
            let field = unsafe { values.as_mut().and_then(|_| values.add(at).as_mut()) }.ok_or(Error::InvalidArgument)?;
            let is_known = field.id == RECOVERY_ACTION_FIELD && has_recovery_action(&state);
            field.result = if is_known { 0 } else { Error::NotSupported as u32 };
            (field.kind, field.value) = (UNSIGNED_INT, state.gpus[device.index()].recovery_action.into());
        }
        Ok(())
    }
}

fn supported(state: &State) -> u64 {
    XID | ECC | if has_recovery_action(state) { UNAVAILABLE | RECOVERY_ACTION } else { 0 }
}

fn subscriptions(set: Option<&EventSet>) -> Result<MutexGuard<'_, Vec<Subscription>>> {
    Ok(set.ok_or(Error::InvalidArgument)?.0.lock().unwrap_or_else(PoisonError::into_inner))
}

fn next(subscriptions: &mut [Subscription], all: &[events::Event]) -> Option<events::Event> {
    all.iter().enumerate().find_map(|(at, event)| {
        let wants =
            |one: &&mut Subscription| one.gpu == event.gpu && one.kinds & event.kind != 0 && one.told <= at;
        subscriptions.iter_mut().find(wants)?.told = at + 1;
        Some(*event)
    })
}
