//! The MIG calls that nvml-wrapper lacks or gets wrong.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    NvmlLib, nvmlComputeInstanceProfileInfo_t, nvmlGpuInstance_t, nvmlGpuInstancePlacement_t,
    nvmlGpuInstanceProfileInfo_t,
};

use crate::types::Placement;

type Result<T> = std::result::Result<T, NvmlError>;

/// NVML fills these arrays up to a profile's maximum, which is at most 8.
const LIST_CAPACITY: usize = 64;
const SHARED_ENGINES: u32 = 0;

/// Calls a function whose last argument, left out here, receives its answer.
macro_rules! call {
    ($library:expr, $symbol:ident($($argument:expr),*)) => {{
        let (function, mut answer) = (nvml_sym($library.$symbol.as_ref())?, MaybeUninit::zeroed());
        // SAFETY: the handles are live, each array holds `LIST_CAPACITY`, and zeros are a valid value of every answer.
        unsafe { nvml_try(function($($argument,)* answer.as_mut_ptr())).map(|()| answer.assume_init()) }
    }};
}

fn library<'a>(gpu: &Device<'a>) -> &'a NvmlLib {
    gpu.nvml().lib()
}

/// The call succeeds even if the mode does not change. Its activation status has the real outcome.
pub(super) fn set_mode(gpu: &Device<'_>, enabled: bool) -> Result<()> {
    nvml_try(gpu.set_mig_mode(enabled)?)
}

pub(super) fn profile(gpu: &Device<'_>, index: u32) -> Result<nvmlGpuInstanceProfileInfo_t> {
    call!(library(gpu), nvmlDeviceGetGpuInstanceProfileInfo(gpu.handle(), index))
}

pub(super) fn placements(gpu: &Device<'_>, profile_id: u32) -> Result<Vec<Placement>> {
    let mut list = [nvmlGpuInstancePlacement_t { start: 0, size: 0 }; LIST_CAPACITY];
    // The count is also an input here, so it is asked for first.
    let mut count = call!(
        library(gpu),
        nvmlDeviceGetGpuInstancePossiblePlacements_v2(gpu.handle(), profile_id, null_mut())
    )?;
    if count as usize > LIST_CAPACITY {
        return Err(NvmlError::InsufficientSize(Some(count as usize)));
    }
    let function = nvml_sym(library(gpu).nvmlDeviceGetGpuInstancePossiblePlacements_v2.as_ref())?;
    // SAFETY: the handle is live, and the array holds `count` placements.
    nvml_try(unsafe { function(gpu.handle(), profile_id, list.as_mut_ptr(), &raw mut count) })?;
    Ok(list.iter().take(count as usize).map(|at| Placement { start: at.start, size: at.size }).collect())
}

/// A MIG device's GPU instance ID and compute instance ID.
pub(super) fn ids(device: &Device<'_>) -> Result<(u32, u32)> {
    let instance = call!(library(device), nvmlDeviceGetGpuInstanceId(device.handle()))?;
    Ok((instance, call!(library(device), nvmlDeviceGetComputeInstanceId(device.handle()))?))
}

/// A GPU instance's handle.
pub(super) struct Instance<'a> {
    library: &'a NvmlLib,
    handle: nvmlGpuInstance_t,
}

impl<'a> Instance<'a> {
    pub(super) fn all(gpu: &Device<'a>, profile_id: u32) -> Result<Vec<Self>> {
        let (library, mut list) = (library(gpu), [null_mut(); LIST_CAPACITY]);
        let count = call!(library, nvmlDeviceGetGpuInstances(gpu.handle(), profile_id, list.as_mut_ptr()))?;
        Ok(list.into_iter().take(count as usize).map(|handle| Self { library, handle }).collect())
    }

    pub(super) fn by_id(gpu: &Device<'a>, id: u32) -> Result<Self> {
        let library = library(gpu);
        Ok(Self { library, handle: call!(library, nvmlDeviceGetGpuInstanceById(gpu.handle(), id))? })
    }

    pub(super) fn create(
        gpu: &Device<'a>,
        profile_id: u32,
        Placement { start, size }: Placement,
    ) -> Result<Self> {
        let (library, at) = (library(gpu), nvmlGpuInstancePlacement_t { start, size });
        let handle = call!(
            library,
            nvmlDeviceCreateGpuInstanceWithPlacement(gpu.handle(), profile_id, &raw const at)
        )?;
        Ok(Self { library, handle })
    }

    pub(super) fn id_and_placement(&self) -> Result<(u32, Placement)> {
        let info = call!(self.library, nvmlGpuInstanceGetInfo(self.handle))?;
        Ok((info.id, Placement { start: info.placement.start, size: info.placement.size }))
    }

    pub(super) fn compute_profile(&self, index: u32) -> Result<nvmlComputeInstanceProfileInfo_t> {
        call!(self.library, nvmlGpuInstanceGetComputeInstanceProfileInfo(self.handle, index, SHARED_ENGINES))
    }

    pub(super) fn create_compute(&self, profile_id: u32) -> Result<()> {
        call!(self.library, nvmlGpuInstanceCreateComputeInstance(self.handle, profile_id)).map(drop)
    }

    pub(super) fn destroy_computes(&self, profile_id: u32) -> Result<()> {
        let mut list = [null_mut(); LIST_CAPACITY];
        let count = call!(
            self.library,
            nvmlGpuInstanceGetComputeInstances(self.handle, profile_id, list.as_mut_ptr())
        )?;
        let destroy = nvml_sym(self.library.nvmlComputeInstanceDestroy.as_ref())?;
        // SAFETY: NVML has just given these handles, and each is used once.
        list.into_iter().take(count as usize).try_for_each(|compute| nvml_try(unsafe { destroy(compute) }))
    }

    pub(super) fn destroy(self) -> Result<()> {
        let destroy = nvml_sym(self.library.nvmlGpuInstanceDestroy.as_ref())?;
        // SAFETY: the handle is live, and goes with `self`.
        nvml_try(unsafe { destroy(self.handle) })
    }
}
