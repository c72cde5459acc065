//! The NVML calls that read and change MIG state.

use std::cmp::Reverse;
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::nvmlComputeInstanceProfileInfo_t;

use super::errors::{if_supported, is_unsupported, named};
use super::raw_mig::{self, Instance};
use crate::nvml::protocol::{MigChange, ModeChange};
use crate::types::{ComputeInstance, GpuInstance, Mig, MigProfile, Placement, Resources, profile_name};

/// Covers every GPU instance and compute instance profile. NVML rejects an unknown index as an invalid
/// argument.
const PROFILE_INDEXES: std::ops::Range<u32> = 0..32;

/// The MIG mode alone. A failure is an error, because a partitioned GPU must never be published whole.
pub(super) fn mode(gpu: &Device<'_>, compute_capability: Option<(i32, i32)>) -> Result<Mig, String> {
    match gpu.mig_mode() {
        Ok(mode) => Ok(Mig {
            supported: true,
            enabled: mode.current != 0,
            pending: mode.pending != 0,
            switchable: compute_capability.is_some_and(|(major, _)| major >= 9),
            ..Mig::default()
        }),
        Err(error) if is_unsupported(&error) => Ok(Mig::default()),
        Err(error) => named("nvmlDeviceGetMigMode", Err(error)),
    }
}

pub(super) fn profiles(gpu: &Device<'_>, memory_bytes: Option<u64>) -> Result<Vec<MigProfile>, String> {
    let mut found = Vec::new();
    for index in PROFILE_INDEXES {
        let info = if_supported("nvmlDeviceGetGpuInstanceProfileInfo", raw_mig::profile(gpu, index))?;
        found.extend(info.map(|info| (index, info)));
    }
    found.sort_by_key(|(index, info)| (info.sliceCount, info.memorySizeMB, *index));
    let largest = found.iter().map(|(_, info)| info.memorySizeMB << 20).max();

    let mut profiles = Vec::new();
    for (index, info) in found {
        let placements =
            if_supported("nvmlDeviceGetGpuInstancePossiblePlacements_v2", raw_mig::placements(gpu, info.id))?;
        let engines = [
            info.multiprocessorCount,
            info.copyEngineCount,
            info.decoderCount,
            info.encoderCount,
            info.jpegCount,
            info.ofaCount,
        ];
        profiles.push(MigProfile {
            name: profile_name(
                index,
                info.sliceCount,
                info.memorySizeMB,
                memory_bytes.or(largest).unwrap_or(0),
            ),
            index,
            id: info.id,
            slices: info.sliceCount,
            max_count: info.instanceCount,
            resources: Resources { memory_mib: info.memorySizeMB, engines },
            placements: placements.unwrap_or_default(),
        });
    }
    Ok(profiles)
}

/// Retries, because an instance that is destroyed during the listing invalidates its handle and fails the
/// whole list.
pub(super) fn instances(gpu: &Device<'_>, profiles: &[MigProfile]) -> Result<Vec<GpuInstance>, String> {
    let retries = ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(5);
    (|| list_instances(gpu, profiles)).retry(retries).sleep(std::thread::sleep).call()
}

/// Lists instances by profile, because the list of MIG devices omits a GPU instance that has no compute
/// instance.
fn list_instances(gpu: &Device<'_>, profiles: &[MigProfile]) -> Result<Vec<GpuInstance>, String> {
    let mut instances = Vec::new();
    for profile in profiles {
        for instance in named("nvmlDeviceGetGpuInstances", Instance::all(gpu, profile.id))? {
            let (id, placement) = named("nvmlGpuInstanceGetInfo", instance.id_and_placement())?;
            instances.push(GpuInstance { id, profile_id: profile.id, placement, computes: Vec::new() });
        }
    }
    instances.sort_by_key(|instance| instance.placement);

    for slot in 0..named("nvmlDeviceGetMaxMigDeviceCount", gpu.mig_device_count())? {
        let device = match gpu.mig_device_by_index(slot) {
            Err(NvmlError::NotFound) => continue,
            other => named("nvmlDeviceGetMigDeviceHandleByIndex", other)?,
        };
        let (instance_id, id) = named("nvmlDeviceGetGpuInstanceId", raw_mig::ids(&device))?;
        let attributes = named("nvmlDeviceGetAttributes_v2", device.attributes())?;
        let compute = ComputeInstance {
            id,
            uuid: named("nvmlDeviceGetUUID", device.uuid())?,
            slices: attributes.compute_instance_slice_count,
            multiprocessors: attributes.multiprocessor_count,
        };
        instances
            .iter_mut()
            .filter(|instance| instance.id == instance_id)
            .for_each(|i| i.computes.push(compute.clone()));
    }
    Ok(instances)
}

pub(super) fn locate(gpu: &Device<'_>, instance_id: u32) -> Result<Placement, String> {
    let instance = named("nvmlDeviceGetGpuInstanceById", Instance::by_id(gpu, instance_id))?;
    Ok(named("nvmlGpuInstanceGetInfo", instance.id_and_placement())?.1)
}

pub(super) fn is_busy(gpu: &Device<'_>) -> Result<bool, String> {
    let compute = named("nvmlDeviceGetComputeRunningProcesses_v3", gpu.running_compute_processes_count())?;
    let graphics =
        if_supported("nvmlDeviceGetGraphicsRunningProcesses_v3", gpu.running_graphics_processes_count())?;
    Ok(compute > 0 || graphics.is_some_and(|count| count > 0))
}

pub(super) fn change(gpu: &Device<'_>, change: MigChange) -> Result<(), String> {
    match change {
        MigChange::Create { profile_id, placement } => {
            named("nvmlDeviceCreateGpuInstanceWithPlacement", Instance::create(gpu, profile_id, placement))
                .map(drop)
        }
        MigChange::Fill { profile_id, placement, slices } => fill(gpu, placement, profile_id, slices),
        MigChange::Destroy { instance_id } => destroy(gpu, instance_id),
    }
}

pub(super) fn set_mode(gpu: &Device<'_>, enabled: bool) -> Result<ModeChange, String> {
    let outcome = raw_mig::set_mode(gpu, enabled);
    let now = mode(gpu, None)?;
    if now.enabled == enabled {
        return Ok(ModeChange::Made);
    }
    // Undo a refused change, which would otherwise stay pending and take effect at the next reset.
    if now.pending == enabled {
        let _ = raw_mig::set_mode(gpu, now.enabled);
    }
    match outcome {
        Ok(()) | Err(NvmlError::ResetRequired | NvmlError::NotSupported) => Ok(ModeChange::NeedsReset),
        Err(NvmlError::InUse) => Ok(ModeChange::InUse),
        Err(error) => named("nvmlDeviceSetMigMode", Err(error)),
    }
}

fn fill(gpu: &Device<'_>, placement: Placement, profile_id: u32, slices: Option<u32>) -> Result<(), String> {
    let instances = named("nvmlDeviceGetGpuInstances", Instance::all(gpu, profile_id))?;
    let is_it = |instance: &Instance| instance.id_and_placement().is_ok_and(|(_, at)| at == placement);
    let instance = instances
        .into_iter()
        .find(is_it)
        .ok_or("nvmlGpuInstanceGetInfo: the new GPU instance was not found")?;
    // On a tie take the first profile, which is the plain one: `7_SLICE_NVL` comes later.
    let largest = compute_profiles(&instance)?
        .into_iter()
        .filter(|info| slices.is_none_or(|slices| slices == info.sliceCount))
        .min_by_key(|info| Reverse((info.sliceCount, info.multiprocessorCount)));
    let largest = largest.ok_or("the GPU instance has no compute instance profile")?;
    named("nvmlGpuInstanceCreateComputeInstance", instance.create_compute(largest.id))
}

fn destroy(gpu: &Device<'_>, instance_id: u32) -> Result<(), String> {
    let instance = named("nvmlDeviceGetGpuInstanceById", Instance::by_id(gpu, instance_id))?;
    for profile in compute_profiles(&instance)? {
        named("nvmlComputeInstanceDestroy", instance.destroy_computes(profile.id))?;
    }
    named("nvmlGpuInstanceDestroy", instance.destroy())
}

fn compute_profiles(instance: &Instance<'_>) -> Result<Vec<nvmlComputeInstanceProfileInfo_t>, String> {
    let call = "nvmlGpuInstanceGetComputeInstanceProfileInfo";
    PROFILE_INDEXES
        .filter_map(|index| if_supported(call, instance.compute_profile(index)).transpose())
        .collect()
}
