//! The power limit and the locked clocks. As in NVIDIA's NVML, no call reads a lock back.

use crate::abi::{Device, Error, List, Out, Result};
use crate::model::power::{GRAPHICS_MHZ, GRAPHICS_STEP_MHZ, MEMORY_MHZ, WATTS};

export! {
    fn nvmlDeviceGetPowerManagementLimit(call, device: Device, milliwatts: Out<u32>) {
        milliwatts.set(call.gpu(device)?.power.watts * 1000)
    }

    fn nvmlDeviceGetPowerManagementLimitConstraints(call, device: Device, min: Out<u32>, max: Out<u32>) {
        call.gpu(device)?;
        min.set(WATTS.start() * 1000).and(max.set(WATTS.end() * 1000))
    }

    fn nvmlDeviceSetPowerManagementLimit(call, device: Device, milliwatts: u32) {
        let watts = Some(milliwatts / 1000).filter(|watts| WATTS.contains(watts)).ok_or(Error::InvalidArgument)?;
        call.set(device, |gpu| gpu.power.watts = watts)
    }

    fn nvmlDeviceGetSupportedMemoryClocks(call, device: Device, count: Option<&mut u32>, list: List<u32>) {
        call.gpu(device)?;
        list.set_within(count, MEMORY_MHZ.into())
    }

    fn nvmlDeviceGetSupportedGraphicsClocks(call, device: Device, memory: u32, count: Option<&mut u32>, list: List<u32>) {
        call.gpu(device)?;
        MEMORY_MHZ.contains(&memory).then_some(()).ok_or(Error::NotFound)?;
        list.set_within(count, GRAPHICS_MHZ.rev().step_by(GRAPHICS_STEP_MHZ).collect())
    }

    fn nvmlDeviceSetGpuLockedClocks(call, device: Device, min: u32, max: u32) {
        let range = ordered(min, max)?;
        call.set(device, |gpu| gpu.power.graphics_mhz = Some(range))
    }

    fn nvmlDeviceResetGpuLockedClocks(call, device: Device) { call.set(device, |gpu| gpu.power.graphics_mhz = None) }

    fn nvmlDeviceSetMemoryLockedClocks(call, device: Device, min: u32, max: u32) {
        // Volta has no such lock, and Hopper can only lock the clock for its next initialisation.
        if matches!(call.profile(device)?.compute_capability.0, 0..=7 | 9) {
            return Err(Error::NotSupported);
        }
        let range = ordered(min, max)?;
        call.set(device, |gpu| gpu.power.memory_mhz = Some(range))
    }

    fn nvmlDeviceResetMemoryLockedClocks(call, device: Device) { call.set(device, |gpu| gpu.power.memory_mhz = None) }
}

fn ordered(min: u32, max: u32) -> Result<(u32, u32)> {
    if min <= max { Ok((min, max)) } else { Err(Error::InvalidArgument) }
}
