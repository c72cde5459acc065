//! Calls that nvml-wrapper lacks, or whose newer values it turns into errors.

#![allow(unsafe_code)]

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlDeviceAddressingMode_t, nvmlFieldValue_t, nvmlGpuFabricInfo_t,
    nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_NVLINK as P2P_OVER_NVLINK,
    nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK as P2P_OK,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as LINK_TO_SWITCH, nvmlMemory_t,
    nvmlReturn_t,
};

use crate::nvml::protocol::FabricFacts;
use crate::types::{RecoveryAction, Remap};

/// A call that fills in one value about a device.
type Query<T> = unsafe extern "C" fn(nvmlDevice_t, *mut T) -> nvmlReturn_t;

fn query<T, E>(device: &Device<'_>, symbol: &Result<Query<T>, E>, mut value: T) -> Result<T, NvmlError> {
    let call = symbol.as_ref().map_err(|_| NvmlError::FunctionNotFound)?;
    // SAFETY: the handle is live while `device` is, and the binding's type says that the call writes one `T`.
    nvml_try(unsafe { call(device.handle(), &raw mut value) })?;
    Ok(value)
}

/// The first field of a versioned struct: its size, and its version in the top byte.
fn struct_version<T>(version: u32) -> u32 {
    u32::try_from(size_of::<T>()).unwrap_or(0) | version << 24
}

pub(super) fn brand(gpu: &Device<'_>) -> Result<u32, NvmlError> {
    query(gpu, &gpu.nvml().lib().nvmlDeviceGetBrand, 0)
}

pub(super) fn architecture(gpu: &Device<'_>) -> Result<u32, NvmlError> {
    query(gpu, &gpu.nvml().lib().nvmlDeviceGetArchitecture, 0)
}

pub(super) fn virtualization_mode(gpu: &Device<'_>) -> Result<u32, NvmlError> {
    query(gpu, &gpu.nvml().lib().nvmlDeviceGetVirtualizationMode, 0)
}

pub(super) fn module_id(gpu: &Device<'_>) -> Result<u32, NvmlError> {
    query(gpu, &gpu.nvml().lib().nvmlDeviceGetModuleId, 0)
}

pub(super) fn total_memory(gpu: &Device<'_>) -> Result<u64, NvmlError> {
    let memory = nvmlMemory_t { total: 0, free: 0, used: 0 };
    Ok(query(gpu, &gpu.nvml().lib().nvmlDeviceGetMemoryInfo, memory)?.total)
}

pub(super) fn addressing_mode(gpu: &Device<'_>) -> Result<u32, NvmlError> {
    let mode =
        nvmlDeviceAddressingMode_t { version: struct_version::<nvmlDeviceAddressingMode_t>(1), value: 0 };
    Ok(query(gpu, &gpu.nvml().lib().nvmlDeviceGetAddressingMode, mode)?.value)
}

pub(super) fn remap(gpu: &Device<'_>) -> Result<Remap, NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let (mut correctable, mut uncorrectable, mut pending, mut failed) = (0, 0, 0, 0);
    // SAFETY: the handle is live, and the call writes one `unsigned` through each pointer.
    nvml_try(unsafe {
        call(gpu.handle(), &raw mut correctable, &raw mut uncorrectable, &raw mut pending, &raw mut failed)
    })?;
    Ok(match (failed, pending) {
        (1.., _) => Remap::Failed,
        (0, 1..) => Remap::Pending,
        (0, 0) => Remap::Clear,
    })
}

pub(super) fn recovery_action(gpu: &Device<'_>) -> Result<RecoveryAction, NvmlError> {
    const FIELD: u32 = 230;
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    // SAFETY: zeros are a valid field, the handle is live, and the call fills in one field, of which every value is plain bits.
    unsafe {
        let mut field = nvmlFieldValue_t { fieldId: FIELD, ..std::mem::zeroed() };
        nvml_try(call(gpu.handle(), 1, &raw mut field))?;
        nvml_try(field.nvmlReturn).map(|()| RecoveryAction(field.value.uiVal))
    }
}

/// The first version of the call, which every driver with a fabric has.
pub(super) fn fabric(gpu: &Device<'_>) -> Result<FabricFacts, NvmlError> {
    let blank = nvmlGpuFabricInfo_t { clusterUuid: [0; 16], status: 0, cliqueId: 0, state: 0 };
    let info = query(gpu, &gpu.nvml().lib().nvmlDeviceGetGpuFabricInfo, blank)?;
    Ok(FabricFacts {
        state: info.state,
        status: info.status,
        cluster: info.clusterUuid,
        clique: info.cliqueId,
    })
}

/// The first version of the call, which also answers without `libcuda`.
pub(super) fn cuda_version(nvml: &Nvml) -> Result<u32, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlSystemGetCudaDriverVersion.as_ref())?;
    let mut version = 0;
    // SAFETY: the call writes one `int`.
    nvml_try(unsafe { call(&raw mut version) })?;
    u32::try_from(version).map_err(|_| NvmlError::Unknown)
}

pub(super) fn leads_to_switch(gpu: &Device<'_>, link: u32) -> Result<bool, NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref())?;
    let mut kind = 0;
    // SAFETY: the handle is live, and the call writes one enum.
    nvml_try(unsafe { call(gpu.handle(), link, &raw mut kind) })?;
    Ok(kind == LINK_TO_SWITCH)
}

pub(super) fn reaches_over_nvlink(gpu: &Device<'_>, peer: &Device<'_>) -> Result<bool, NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetP2PStatus.as_ref())?;
    let mut status = u32::MAX;
    // SAFETY: both handles are live, and the call writes one enum.
    nvml_try(unsafe { call(gpu.handle(), peer.handle(), P2P_OVER_NVLINK, &raw mut status) })?;
    Ok(status == P2P_OK)
}
