//! Persistence mode, and the private call behind `nvidia-smi -r`.

use crate::abi::{Device, Error, Out};
use crate::clients;
use crate::model::reset::Refusal;
use crate::model::state::State;

export! {
    fn nvmlDeviceGetPersistenceMode(call, device: Device, mode: Out<u32>) { mode.set(call.gpu(device)?.persistence.into()) }

    fn nvmlDeviceSetPersistenceMode(call, device: Device, mode: u32) { call.set(device, |gpu| gpu.persistence = mode != 0) }

    fn nvmlSimReset(call, devices: *const Device, count: usize) {
        // SAFETY: the caller promises `count` handles.
        let devices = unsafe { std::slice::from_raw_parts(devices, count) };
        let mut root = None;
        for device in devices {
            root = call.node_of(*device)?.root;
        }
        let gpus = Vec::from_iter(devices.iter().map(|device| device.index()));
        if !gpus.iter().all(|gpu| clients::is_alone_on(*gpu)) {
            return Err(Error::InUse);
        }
        let outcome = State::update(&root.ok_or(Error::NoPermission)?, |state| state.reset(&gpus));
        outcome.or(Err(Error::NoPermission))?.map_err(|refusal| match refusal {
            Refusal::InUse => Error::InUse,
            Refusal::NotSupported => Error::NotSupported,
            Refusal::PeerLeftOut => Error::InvalidArgument,
        })
    }
}
