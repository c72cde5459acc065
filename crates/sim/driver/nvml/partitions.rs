//! MIG devices, which are compute instances seen as GPUs.

use crate::abi::{Attributes, Device, Error, Out, Result};
use crate::call::Call;
use crate::instances::{instance, mig_of};

const MAX_DEVICES: u32 = 7;

export! {
    fn nvmlDeviceGetMaxMigDeviceCount(call, device: Device, count: Out<u32>) {
        count.set(call.profile(device)?.shapes.last().map_or(0, |whole| whole.slices().min(MAX_DEVICES)))
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(call, device: Device, index: u32, found: Out<Device>) {
        let (instance, compute) = mig_of(&call, device)?.devices().nth(index as usize).ok_or(Error::NotFound)?;
        found.set(device.instance(instance).compute(compute))
    }

    fn nvmlDeviceIsMigDeviceHandle(call, device: Device, answer: Out<u32>) {
        call.node_of(device)?;
        answer.set(device.compute_id().is_ok().into())
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(call, device: Device, parent: Out<Device>) {
        call.node_of(device)?;
        device.compute_id().and_then(|_| parent.set(Device::of(device.index())))
    }

    fn nvmlDeviceGetGpuInstanceId(call, device: Device, id: Out<u32>) {
        call.gpu(device)?;
        id.set(device.instance_id()?)
    }

    fn nvmlDeviceGetComputeInstanceId(call, device: Device, id: Out<u32>) {
        call.gpu(device)?;
        id.set(device.compute_id()?)
    }

    fn nvmlDeviceGetAttributes_v2(call, device: Device, attributes: Out<Attributes>) {
        let (instance, shape) = instance(&call, device)?;
        let slices = *instance.computes.get(&device.compute_id()?).ok_or(Error::InvalidArgument)?;
        let [multiprocessors, copy_engines, decoders, jpeg_engines, ofa_engines] = shape.engines;
        attributes.set(Attributes {
            engines: [multiprocessors * slices / shape.slices(), copy_engines, decoders, 0, jpeg_engines, ofa_engines],
            instance_slices: shape.slices(),
            compute_slices: slices,
            memory_mib: shape.memory_mib,
        })
    }
}

/// What follows the card's name in a MIG device's, such as `MIG 1c.3g.20gb`.
pub fn name(call: &Call, device: Device) -> Result<String> {
    let (instance, shape) = instance(call, device)?;
    Ok(match *instance.computes.get(&device.compute_id()?).ok_or(Error::InvalidArgument)? {
        slices if slices == shape.slices() => format!("MIG {}", shape.name),
        slices => format!("MIG {slices}c.{}", shape.name),
    })
}
