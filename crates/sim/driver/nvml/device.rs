//! Queries about one GPU.

use crate::abi::{AddressingMode, Buffer, Device, Error, Memory, MemoryV2, Out, PciInfo, field, versioned};
use crate::model::state::Gpu;
use crate::sharing;

const VENDOR: u32 = 0x10de;

export! {
    fn nvmlDeviceGetUUID(call, device: Device, uuid: Buffer, capacity: u32) {
        let own = call.gpu(device)?.uuid;
        match (device.instance_id(), device.compute_id()) {
            (Ok(instance), Ok(compute)) => uuid.set(capacity, &crate::model::mig::uuid(&own, instance, compute)),
            _ => uuid.set(capacity, &own),
        }
    }

    fn nvmlDeviceGetName(call, device: Device, name: Buffer, capacity: u32) {
        let product = call.profile(device)?.product;
        match device.compute_id() {
            Ok(_) => name.set(capacity, &format!("{product} {}", crate::partitions::name(&call, device)?)),
            Err(_) => name.set(capacity, product),
        }
    }

    fn nvmlDeviceGetMinorNumber(call, device: Device, minor: Out<u32>) { minor.set(call.gpu(device)?.minor) }

    fn nvmlDeviceGetModuleId(call, device: Device, id: Out<u32>) {
        call.gpu(device)?;
        id.set(crate::model::fabric_manager::module_id(device.index()))
    }

    fn nvmlDeviceGetBrand(call, device: Device, brand: Out<u32>) {
        brand.set(call.profile(device)?.brand)
    }

    fn nvmlDeviceGetVirtualizationMode(call, device: Device, mode: Out<u32>) {
        mode.set(call.profile(device)?.virtualization_mode)
    }

    fn nvmlDeviceGetArchitecture(call, device: Device, architecture: Out<u32>) {
        architecture.set(call.profile(device)?.architecture)
    }

    fn nvmlDeviceGetCudaComputeCapability(call, device: Device, major: Out<i32>, minor: Out<i32>) {
        let capability = call.profile(device)?.compute_capability;
        major.set(capability.0).and(minor.set(capability.1))
    }

    fn nvmlDeviceGetMemoryInfo(call, device: Device, memory: Out<Memory>) {
        let (total, used) = sharing::memory(&call, device)?;
        memory.set(Memory { total, free: total - used, used })
    }

    fn nvmlDeviceGetMemoryInfo_v2(call, device: Device, memory: Option<&mut MemoryV2>) {
        let (total, used) = sharing::memory(&call, device)?;
        let memory = versioned(memory, 2, |memory| memory.version)?;
        *memory = MemoryV2 { version: memory.version, total, reserved: 0, free: total - used, used };
        Ok(())
    }

    fn nvmlDeviceGetPciInfo_v3(call, device: Device, info: Out<PciInfo>) {
        info.set(pci_info(&call.gpu(device)?))
    }

    fn nvmlDeviceGetRemappedRows(call, device: Device, correctable: Out<u32>, uncorrectable: Out<u32>, pending: Out<u32>, failed: Out<u32>) {
        let gpu = call.gpu(device)?;
        if !gpu.mig.instances.is_empty() {
            return Err(Error::NotSupported);
        }
        correctable.set(0).and(uncorrectable.set((gpu.remap_pending || gpu.remap_failed).into()))?;
        pending.set(gpu.remap_pending.into()).and(failed.set(gpu.remap_failed.into()))
    }

    fn nvmlDeviceGetEccMode(call, device: Device, current: Out<u32>, pending: Out<u32>) {
        call.gpu(device)?;
        current.set(1).and(pending.set(1))
    }

    fn nvmlDeviceGetPcieReplayCounter(call, device: Device, count: Out<u32>) {
        call.gpu(device)?;
        count.set(0)
    }

    fn nvmlDeviceGetAddressingMode(call, device: Device, mode: Option<&mut AddressingMode>) {
        let value = call.profile(device)?.addressing_mode.ok_or(Error::NotSupported)?;
        versioned(mode, 1, |mode| mode.version)?.value = value;
        Ok(())
    }
}

pub fn pci_info(gpu: &Gpu) -> PciInfo {
    let address = gpu.address().to_uppercase();
    PciInfo {
        legacy_bus_id: field(&address),
        domain: gpu.domain,
        bus: gpu.bus,
        device: gpu.slot,
        device_and_vendor: gpu.profile.device_id << 16 | VENDOR,
        subsystem: VENDOR,
        bus_id: field(&format!("{address:0>16}")),
    }
}
