//! Initialisation, versions and handles.

use std::ffi::c_char;
use std::sync::atomic::Ordering;

use crate::abi::{Buffer, Device, Error, Out, Result, Text};
use crate::call::{Call, USERS};
use crate::clients;
use crate::model::profile::cuda_version;
use crate::model::state::Gpu;

const NO_ATTACH: u32 = 2;

export! {
    fn nvmlInit_v2(call) { initialise(&call, 0) }

    fn nvmlInitWithFlags(call, flags: u32) { initialise(&call, flags) }

    fn nvmlShutdown(call) {
        call.node()?;
        if USERS.fetch_sub(1, Ordering::SeqCst) == 1 {
            clients::detach();
        }
        Ok(())
    }

    fn nvmlSystemGetDriverVersion(call, version: Buffer, capacity: u32) {
        version.set(capacity, &call.node()?.version)
    }

    fn nvmlSystemGetNVMLVersion(call, version: Buffer, capacity: u32) {
        let driver = call.node()?.version;
        version.set(capacity, &format!("{}.{driver}", cuda_version(&driver) / 1000))
    }

    fn nvmlSystemGetCudaDriverVersion(call, version: Out<i32>) { version.set(cuda_version(&call.node()?.version)) }

    fn nvmlSystemGetCudaDriverVersion_v2(call, version: Out<i32>) { version.set(cuda_version(&call.node()?.version)) }

    fn nvmlDeviceGetCount_v2(call, count: Out<u32>) {
        count.set(call.node()?.visible_gpus().len().try_into().or(Err(Error::Unknown))?)
    }

    fn nvmlDeviceGetHandleByIndex_v2(call, index: u32, device: Out<Device>) {
        let found = *call.node()?.visible_gpus().get(index as usize).ok_or(Error::InvalidArgument)?;
        hand_out(&call, found, device)
    }

    fn nvmlDeviceGetHandleByUUID(call, uuid: Text, device: Out<Device>) {
        let uuid = uuid.get()?;
        hand_out(&call, find(&call, |gpu| gpu.uuid == uuid)?, device)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(call, bus_id: Text, device: Out<Device>) {
        let bus_id = bus_id.get()?.to_lowercase();
        hand_out(&call, find(&call, |gpu| bus_id.ends_with(&gpu.address()))?, device)
    }

    fn nvmlDeviceGetIndex(call, device: Device, index: Out<u32>) {
        let mut visible = (0..).zip(call.node_of(device)?.visible_gpus());
        index.set(visible.find(|(_, gpu)| *gpu == device.index()).ok_or(Error::InvalidArgument)?.0)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let texts = [
        (0, c"Success"),
        (Error::Uninitialized as u32, c"Uninitialized"),
        (Error::InvalidArgument as u32, c"Invalid Argument"),
        (Error::NotSupported as u32, c"Not Supported"),
        (Error::NotFound as u32, c"Not Found"),
        (Error::InsufficientSize as u32, c"Insufficient Size"),
        (Error::DriverNotLoaded as u32, c"Driver Not Loaded"),
        (Error::Timeout as u32, c"Timeout"),
        (Error::GpuIsLost as u32, c"GPU is lost"),
        (Error::InUse as u32, c"In use by another client"),
        (Error::InsufficientResources as u32, c"Insufficient Resources"),
        (Error::ModuleMismatch as u32, c"Driver/library version mismatch"),
    ];
    texts.iter().find(|(known, _)| *known == code).map_or(c"Unknown Error", |(_, text)| text).as_ptr()
}

fn initialise(call: &Call, flags: u32) -> Result {
    let view = call.view(None)?;
    if !view.matches_module() {
        return Err(Error::ModuleMismatch);
    }
    clients::attach(&view);
    if flags & NO_ATTACH == 0 {
        view.visible_gpus().into_iter().for_each(|gpu| clients::open(&view, gpu));
    }
    USERS.fetch_add(1, Ordering::SeqCst);
    Ok(())
}

fn find(call: &Call, is_it: impl Fn(&Gpu) -> bool) -> Result<usize> {
    let view = call.node()?;
    view.visible_gpus().into_iter().find(|index| is_it(&view.state.gpus[*index])).ok_or(Error::NotFound)
}

fn hand_out(call: &Call, index: usize, device: Out<Device>) -> Result {
    clients::open(&call.node_of(Device::of(index))?, index);
    device.set(Device::of(index))
}
