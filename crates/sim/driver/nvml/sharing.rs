//! Settings and load.

use crate::abi::{Device, Error, List, Out, Process, Result};
use crate::call::Call;
use crate::model::sharing::{self, Settings};
use crate::model::state::{Gpu, State};

const EXCLUSIVE_THREAD: u32 = 1;

export! {
    fn nvmlDeviceGetComputeMode(call, device: Device, mode: Out<u32>) {
        mode.set(call.gpu(device)?.settings.compute_mode)
    }

    fn nvmlDeviceSetComputeMode(call, device: Device, mode: u32) {
        if mode == EXCLUSIVE_THREAD {
            return Err(Error::NotSupported);
        }
        set(&call, device, mode, |settings| &mut settings.compute_mode)
    }

    // These two stand for the private calls that NVIDIA's nvidia-smi makes.
    fn nvmlSimGetTimeSlice(call, device: Device, slice: Out<u32>) { slice.set(call.gpu(device)?.settings.time_slice) }

    fn nvmlSimSetTimeSlice(call, device: Device, slice: u32) {
        set(&call, device, slice, |settings| &mut settings.time_slice)
    }

    fn nvmlDeviceGetUtilizationRates(call, device: Device, rates: Out<[u32; 2]>) {
        let gpu = call.gpu(device)?;
        if gpu.mig.enabled {
            return Err(Error::NotSupported);
        }
        let compute = gpu.processes.iter().map(|process| process.utilization).fold(0, u32::saturating_add).min(100);
        rates.set([compute, compute / 2])
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(call, device: Device, count: Option<&mut u32>, list: List<Process>) {
        let (processes, count) = (processes(&call.gpu(device)?, device), count.ok_or(Error::InvalidArgument)?);
        let needed = processes.len().try_into().or(Err(Error::Unknown))?;
        if std::mem::replace(count, needed) < needed {
            return Err(Error::InsufficientSize);
        }
        list.fill(processes.into_iter().map(|process| Process {
            id: process.pid,
            memory: u64::from(process.memory_mib) << 20,
            instance: process.instance.unwrap_or(u32::MAX),
            compute: process.instance.map_or(u32::MAX, |_| 0),
        }));
        Ok(())
    }
}

/// The total and the used bytes of a GPU or a MIG device.
pub fn memory(call: &Call, device: Device) -> Result<(u64, u64)> {
    let total = match device.instance_id() {
        Ok(_) => crate::instances::instance(call, device)?.1.memory_mib,
        Err(_) => call.profile(device)?.memory_mib,
    };
    let used: u64 =
        processes(&call.gpu(device)?, device).iter().map(|process| u64::from(process.memory_mib)).sum();
    Ok((total << 20, used.min(total) << 20))
}

/// What is busy without a process of its own has a small one.
fn processes(gpu: &Gpu, device: Device) -> Vec<sharing::Process> {
    let instances = gpu.mig.instances.iter().filter(|(_, instance)| instance.busy).map(|(id, _)| Some(*id));
    let unnamed = instances
        .chain(gpu.busy.then_some(None))
        .filter(|instance| gpu.processes.iter().all(|process| process.instance != *instance))
        .map(|instance| sharing::Process { pid: 4242, memory_mib: 1, utilization: 0, instance });
    let is_on_device =
        |process: &sharing::Process| device.instance_id().ok().is_none_or(|id| process.instance == Some(id));
    gpu.processes.iter().copied().chain(unnamed).filter(is_on_device).collect()
}

fn set(call: &Call, device: Device, value: u32, field: fn(&mut Settings) -> &mut u32) -> Result {
    let root = call.node_of(device)?.root.ok_or(Error::NoPermission)?;
    if value > 3 || device.instance_id().is_ok() {
        return Err(Error::InvalidArgument);
    }
    State::update(&root, |state| *field(&mut state.gpus[device.index()].settings) = value)
        .or(Err(Error::NoPermission))
}
