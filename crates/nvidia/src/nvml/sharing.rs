//! The NVML calls for compute modes, links and usage. They run only in the worker.

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::ComputeMode as Mode;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::NVML_NVLINK_MAX_LINKS;

use super::mig::{from, if_offered};
use super::protocol::LinkFacts;
use super::queries::is_unsupported;
use super::{raw, raw_mig};
use crate::{ComputeMode, GpuUsage, Memory, PartitionUsage, ProcessUsage, Utilization};

/// The mode, after setting it if asked to. `None` for a card without one.
pub(super) fn compute_mode(
    gpu: &mut Device<'_>,
    set: Option<ComputeMode>,
) -> Result<Option<ComputeMode>, String> {
    let outcome = set.map(|mode| {
        gpu.set_compute_mode(match mode {
            ComputeMode::Default => Mode::Default,
            ComputeMode::Prohibited => Mode::Prohibited,
            ComputeMode::ExclusiveProcess => Mode::ExclusiveProcess,
        })
    });
    match outcome {
        Some(Err(error)) if is_unsupported(&error) => Ok(None),
        Some(outcome) => from("nvmlDeviceSetComputeMode", outcome).map(|()| set),
        None => Ok(if_offered("nvmlDeviceGetComputeMode", gpu.compute_mode())?.map(|mode| match mode {
            Mode::Default => ComputeMode::Default,
            Mode::Prohibited => ComputeMode::Prohibited,
            // Drivers have long treated the two as one.
            Mode::ExclusiveThread | Mode::ExclusiveProcess => ComputeMode::ExclusiveProcess,
        })),
    }
}

/// Where the GPU's links lead. This opens none of the devices there.
pub(super) fn links(gpu: &Device<'_>) -> Result<LinkFacts, String> {
    let mut facts = LinkFacts::default();
    for number in 0..NVML_NVLINK_MAX_LINKS {
        let link = gpu.link_wrapper_for(number);
        if if_offered("nvmlDeviceGetNvLinkState", link.is_active())? != Some(true) {
            continue;
        }
        facts.any_active = true;
        // The rest only names the group, so it may fail.
        if raw::leads_to_switch(gpu, number).unwrap_or(false) {
            return Ok(LinkFacts { switched: true, ..facts });
        }
        facts.neighbours.extend(link.remote_pci_info().map(|info| info.bus_id));
    }
    Ok(facts)
}

pub(super) fn are_linked(gpu: &Device<'_>, peer: &Device<'_>) -> Result<bool, String> {
    Ok(if_offered("nvmlDeviceGetP2PStatus", raw::reaches_over_nvlink(gpu, peer))?.unwrap_or(false))
}

/// A GPU withholds various figures in MIG mode, or from some callers, so each may be missing.
pub(super) fn usage(gpu: &Device<'_>) -> Result<GpuUsage, String> {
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
    Ok(GpuUsage {
        uuid: from("nvmlDeviceGetUUID", gpu.uuid())?,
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

/// MPS clients have a list of their own, and may be on both.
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
