//! The NVML calls for a GPU's memory, load and processes.

use std::collections::BTreeMap;

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;

use super::errors::{if_supported, named};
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
    let partitions = Vec::from_iter((0..slots.unwrap_or(0)).map(partition));
    // `NotFound` is an empty slot.
    let is_complete = partitions.iter().all(|answer| matches!(answer, Ok(_) | Err(NvmlError::NotFound)));
    let graphics = if_supported("the graphics processes", gpu.running_graphics_processes());
    let may_be_numa_node = match gpu.numa_node_id() {
        Ok(_) => true,
        Err(NvmlError::NotSupported) => false,
        // Older drivers lack the call. Only Grace CPUs take a GPU's memory as a NUMA node.
        Err(_) => cfg!(target_arch = "aarch64"),
    };
    Ok(UsageFacts {
        uuid: named("nvmlDeviceGetUUID", gpu.uuid())?,
        memory: memory(gpu),
        utilization: (gpu.utilization_rates().ok()).map(|rates| Utilization { compute_percent: rates.gpu }),
        partitions: partitions.into_iter().flatten().collect(),
        can_attribute_memory: graphics.is_ok() && !may_be_numa_node,
        processes: processes(gpu, graphics.ok().flatten().unwrap_or_default()).filter(|_| is_complete),
    })
}

fn memory(device: &Device<'_>) -> Option<Memory> {
    device.memory_info().ok().map(|info| Memory { used_bytes: info.used, total_bytes: info.total })
}

/// NVML has a list each for graphics, compute and MPS, and a process may be on several. Returns `None` if the compute
/// list can't be read. That list has the MPS server, so the list of its clients is optional.
fn processes(gpu: &Device<'_>, graphics: Vec<ProcessInfo>) -> Option<Vec<ProcessUsage>> {
    let compute = if_supported("the compute processes", gpu.running_compute_processes()).ok()?;
    let clients = gpu.mps_running_compute_processes().unwrap_or_default();
    let mut processes = BTreeMap::new();
    for (is_graphics, list) in [(false, compute.unwrap_or_default()), (false, clients), (true, graphics)] {
        for ProcessInfo { pid, used_gpu_memory, gpu_instance_id, compute_instance_id } in list {
            let process =
                processes.entry((pid, gpu_instance_id, compute_instance_id)).or_insert(ProcessUsage {
                    pid,
                    used_bytes: match used_gpu_memory {
                        UsedGpuMemory::Used(bytes) => Some(bytes),
                        UsedGpuMemory::Unavailable => None,
                    },
                    instance_id: gpu_instance_id,
                    compute_id: compute_instance_id,
                    is_graphics,
                    is_compute: !is_graphics,
                });
            process.is_graphics |= is_graphics;
        }
    }
    Some(processes.into_values().collect())
}
