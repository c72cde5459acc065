//! XID events.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::abi::{Device, Error, Event, Out, Result};
use crate::doorbell::Doorbell;
use crate::model::state::Xid;

const XID: u64 = 0x8;
/// With the single-bit and double-bit ECC events, which never fire.
const SUPPORTED: u64 = XID | 0x1 | 0x2;
const WHOLE_GPU: u32 = u32::MAX;

/// For each registered GPU: its index, and how far into the node's XIDs it has been told.
struct EventSet(Mutex<Vec<(usize, usize)>>, Doorbell);

export! {
    fn nvmlEventSetCreate(call, set: Out<Box<EventSet>>) {
        set.set(Box::new(EventSet(Mutex::default(), Doorbell::of(call.node()?.root.as_deref()))))
    }

    fn nvmlEventSetFree(call, set: Option<Box<EventSet>>) {
        call.node()?;
        set.map(drop).ok_or(Error::InvalidArgument)
    }

    fn nvmlDeviceGetSupportedEventTypes(call, device: Device, kinds: Out<u64>) {
        call.gpu(device)?;
        kinds.set(SUPPORTED)
    }

    fn nvmlDeviceRegisterEvents(call, device: Device, kinds: u64, set: Option<&EventSet>) {
        let past = call.node_of(device)?.state.xids.len();
        if kinds & !SUPPORTED != 0 {
            return Err(Error::NotSupported);
        }
        cursors(set)?.extend((kinds & XID != 0).then_some((device.index(), past)));
        Ok(())
    }

    fn nvmlEventSetWait_v2(call, set: Option<&EventSet>, event: Out<Event>, milliseconds: u32) {
        let deadline = Instant::now() + Duration::from_millis(milliseconds.into());
        loop {
            let xids = call.node()?.state.xids;
            if let Some(Xid { gpu, code, instance }) = next_xid(&mut cursors(set)?, &xids) {
                let (gpu_instance, compute_instance) = instance.map_or((WHOLE_GPU, WHOLE_GPU), |id| (id, 0));
                return event.set(Event { device: Device::of(gpu), kind: XID, data: code, gpu_instance, compute_instance });
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Error::Timeout)?;
            set.ok_or(Error::InvalidArgument)?.1.wait(left);
        }
    }
}

fn cursors(set: Option<&EventSet>) -> Result<MutexGuard<'_, Vec<(usize, usize)>>> {
    Ok(set.ok_or(Error::InvalidArgument)?.0.lock().unwrap_or_else(PoisonError::into_inner))
}

fn next_xid(cursors: &mut [(usize, usize)], xids: &[Xid]) -> Option<Xid> {
    xids.iter().enumerate().find_map(|(at, xid)| {
        let (_, told) = cursors.iter_mut().find(|(gpu, told)| *gpu == xid.gpu && *told <= at)?;
        *told = at + 1;
        Some(*xid)
    })
}
