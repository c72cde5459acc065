//! XID events.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::abi::{Device, Error, Event, Out, Result};
use crate::call::POLL;

const XID: u64 = 0x8;
/// With the single-bit and double-bit ECC events, which never fire.
const SUPPORTED: u64 = XID | 0x1 | 0x2;
const WHOLE_GPU: u32 = u32::MAX;

/// For each registered GPU: its index, and how far into the node's XIDs it has been told.
#[derive(Default)]
struct EventSet(Mutex<Vec<(usize, usize)>>);

export! {
    fn nvmlEventSetCreate(call, set: Out<Box<EventSet>>) {
        call.node()?;
        set.set(Box::default())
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
            if let Some((gpu, code)) = next_xid(&mut cursors(set)?, &call.node()?.state.xids) {
                let (device, gpu_instance, compute_instance) = (Device::of(gpu), WHOLE_GPU, WHOLE_GPU);
                return event.set(Event { device, kind: XID, data: code, gpu_instance, compute_instance });
            }
            if Instant::now() >= deadline {
                return Err(Error::Timeout);
            }
            std::thread::sleep(POLL);
        }
    }
}

fn cursors(set: Option<&EventSet>) -> Result<MutexGuard<'_, Vec<(usize, usize)>>> {
    Ok(set.ok_or(Error::InvalidArgument)?.0.lock().unwrap_or_else(PoisonError::into_inner))
}

fn next_xid(cursors: &mut [(usize, usize)], xids: &[(usize, u64)]) -> Option<(usize, u64)> {
    xids.iter().enumerate().find_map(|(at, xid)| {
        let (_, told) = cursors.iter_mut().find(|(gpu, told)| *gpu == xid.0 && *told <= at)?;
        *told = at + 1;
        Some(*xid)
    })
}
