//! Settings and load.

use crate::abi::{Device, Error, List, Out, Process, Result};
use crate::call::Call;
use crate::model::sharing::{self, Settings};
use crate::model::state::Gpu;

const EXCLUSIVE_THREAD: u32 = 1;
/// The addressing mode of the Grace systems, whose GPU memory is a NUMA node.
const ATS: u32 = 2;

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
        list.set_within(count, listed(processes(&call.gpu(device)?, device)))
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(call, device: Device, count: Option<&mut u32>, list: List<Process>) {
        list.set_within(count, listed(call.gpu(device)?.graphics_processes))
    }

    fn nvmlDeviceGetNumaNodeId(call, device: Device, node: Out<u32>) {
        let is_coherent = call.profile(device)?.addressing_mode == Some(ATS);
        node.set(is_coherent.then(|| 2 + 8 * device.index()).and_then(|id| id.try_into().ok()).ok_or(Error::NotSupported)?)
    }
}

fn listed(processes: Vec<sharing::Process>) -> Vec<Process> {
    let listed = |process: sharing::Process| Process {
        id: process.pid,
        memory: u64::from(process.memory_mib) << 20,
        instance: process.instance.unwrap_or(u32::MAX),
        compute: process.instance.map_or(u32::MAX, |_| 0),
    };
    processes.into_iter().map(listed).collect()
}

/// The total and the used bytes of a GPU or a MIG device.
pub fn memory(call: &Call, device: Device) -> Result<(u64, u64)> {
    let total = match device.instance_id() {
        Ok(_) => crate::instances::instance(call, device)?.1.memory_mib,
        Err(_) => call.profile(device)?.memory_mib,
    };
    let gpu = call.gpu(device)?;
    let only_graphics =
        gpu.graphics_processes.iter().copied().filter(|process| !gpu.processes.contains(process));
    let of_processes =
        processes(&gpu, device).into_iter().chain(only_graphics).map(|process| process.memory_mib);
    let used: u64 = of_processes.chain([gpu.leaked_mib]).map(u64::from).sum();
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
    if value > 3 {
        return Err(Error::InvalidArgument);
    }
    call.set(device, |gpu| *field(&mut gpu.settings) = value)
}
