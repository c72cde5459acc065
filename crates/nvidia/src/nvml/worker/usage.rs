//! The NVML calls for a GPU's memory, load and processes.

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use super::errors::named;
use super::raw_mig;
use crate::nvml::protocol::UsageFacts;
use crate::types::{Memory, PartitionUsage, ProcessUsage, Utilization};

/// NVML omits some figures in MIG mode or for unprivileged callers, so each is optional.
pub(super) fn usage(gpu: &Device<'_>) -> Result<UsageFacts, String> {
    let slots =
        if gpu.mig_mode().is_ok_and(|mode| mode.current != 0) { gpu.mig_device_count() } else { Ok(0) };
    let partition = |slot| {
        let device = gpu.mig_device_by_index(slot)?;
        let (instance_id, compute_id) = raw_mig::ids(&device)?;
        Ok::<_, NvmlError>(PartitionUsage {
            uuid: device.uuid()?,
            instance_id,
            compute_id,
            memory: memory(&device),
        })
    };
    Ok(UsageFacts {
        uuid: named("nvmlDeviceGetUUID", gpu.uuid())?,
        memory: memory(gpu),
        utilization: (gpu.utilization_rates().ok())
            .map(|rates| Utilization { compute_percent: rates.gpu, memory_percent: rates.memory }),
        partitions: (0..slots.unwrap_or(0)).flat_map(partition).collect(),
        processes: processes(gpu),
    })
}

fn memory(device: &Device<'_>) -> Option<Memory> {
    device.memory_info().ok().map(|info| Memory { used_bytes: info.used, total_bytes: info.total })
}

/// NVML lists MPS clients separately, and a process may be on both lists.
fn processes(gpu: &Device<'_>) -> Option<Vec<ProcessUsage>> {
    let mut all = gpu.running_compute_processes().ok()?;
    all.extend(gpu.mps_running_compute_processes().unwrap_or_default());
    let mut processes = Vec::from_iter(all.into_iter().map(|process| ProcessUsage {
        pid: process.pid,
        used_bytes: match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        },
        instance_id: process.gpu_instance_id,
        compute_id: process.compute_instance_id,
    }));
    let identity = |process: &ProcessUsage| (process.pid, process.instance_id, process.compute_id);
    processes.sort_by_key(identity);
    processes.dedup_by_key(|process| identity(process));
    Some(processes)
}
