//! Loads NVML, finds GPUs, and runs the queries that describe them.

use std::path::Path;

use nvml_wrapper::bitmasks::InitFlags;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_VGPU as VGPU_GUEST;

use super::errors::{describe, is_unsupported};
use super::{mig, raw};
use crate::nvml::protocol::{FabricFacts, GpuFacts, GpuId, SystemFacts};
use crate::types::Remap;

/// The loaded library.
pub(super) struct Library {
    pub(super) nvml: Nvml,
    /// The addresses of the GPUs that may be opened. `None` means all.
    only: Option<Vec<String>>,
}

impl Library {
    pub(super) fn start(path: &Path, only: Option<Vec<String>>) -> Result<Self, String> {
        let flags = if only.is_some() { InitFlags::NO_ATTACH } else { InitFlags::empty() };
        let nvml = Nvml::builder().lib_path(path.as_os_str()).flags(flags).init();
        nvml.map(|nvml| Self { nvml, only }).map_err(|error| match error {
            NvmlError::LibloadingError(cause) => format!("cannot load the library: {cause}"),
            NvmlError::DriverNotLoaded => "driver not loaded: load the `nvidia` kernel module".into(),
            NvmlError::LibRmVersionMismatch => {
                "the library and the loaded kernel module differ in version".into()
            }
            other => describe("nvmlInit_v2", &other),
        })
    }

    pub(super) fn system(&self) -> Result<SystemFacts, String> {
        let (nvml, mut queries) = (&self.nvml, Optional::default());
        Ok(SystemFacts {
            gpu_count: match &self.only {
                Some(only) => only.len().try_into().unwrap_or(u32::MAX),
                None => nvml.device_count().map_err(|error| describe("nvmlDeviceGetCount_v2", &error))?,
            },
            driver_version: queries.ask("nvmlSystemGetDriverVersion", nvml.sys_driver_version())?,
            cuda_version: queries.ask("nvmlSystemGetCudaDriverVersion", raw::cuda_version(nvml))?,
            failed_queries: queries.failed,
        })
    }

    pub(super) fn device(&self, gpu_id: GpuId) -> Result<Device<'_>, String> {
        let nvml = &self.nvml;
        let at = |address: &String| {
            nvml.device_by_pci_bus_id(address.as_str())
                .map_err(|e| describe("nvmlDeviceGetHandleByPciBusId_v2", &e))
        };
        match (gpu_id, &self.only) {
            (GpuId::Index(index), None) => {
                nvml.device_by_index(index).map_err(|e| describe("nvmlDeviceGetHandleByIndex_v2", &e))
            }
            (GpuId::Uuid(uuid), None) => {
                nvml.device_by_uuid(uuid).map_err(|e| describe("nvmlDeviceGetHandleByUUID", &e))
            }
            (GpuId::Index(index), Some(only)) => {
                at(only.get(index as usize).ok_or("there is no such GPU")?)
            }
            (GpuId::Uuid(uuid), Some(only)) if let [address] = &only[..] => match at(address)? {
                gpu if gpu.uuid().is_ok_and(|found| found != uuid) => {
                    Err(format!("{uuid} is excluded, or gone"))
                }
                gpu => Ok(gpu),
            },
            // NVML's lookup by UUID would open other GPUs while searching, including excluded GPUs.
            (GpuId::Uuid(uuid), Some(only)) => (only.iter().flat_map(at))
                .find(|gpu| gpu.uuid().is_ok_and(|found| found == uuid))
                .ok_or(format!("{uuid} is excluded, or does not answer")),
        }
    }
}

pub(super) fn gpu(gpu: &Device<'_>) -> Result<GpuFacts, String> {
    let mut queries = Optional::default();
    let capability = gpu.cuda_compute_capability().map(|capability| (capability.major, capability.minor));
    let compute_capability = queries.ask("nvmlDeviceGetCudaComputeCapability", capability)?;
    let memory_bytes = queries.ask("nvmlDeviceGetMemoryInfo", raw::total_memory(gpu))?;

    let mut mig = mig::mode(gpu, compute_capability)?;
    let virtualization_mode =
        queries.ask("nvmlDeviceGetVirtualizationMode", raw::virtualization_mode(gpu))?;
    mig.is_vgpu = virtualization_mode == Some(VGPU_GUEST);
    mig.switchable &= !mig.is_vgpu;
    if mig.enabled {
        mig.profiles = mig::profiles(gpu, memory_bytes)?;
        mig.instances = mig::instances(gpu, &mig.profiles)?;
    } else if mig.supported && !mig.is_vgpu {
        // With MIG off, the GPU is usable even if its profiles can't be read.
        mig.profiles =
            mig::profiles(gpu, memory_bytes).map_err(|cause| queries.failed.push(cause)).unwrap_or_default();
    }
    let unsupported = if mig.enabled { Remap::Unknown } else { Remap::Clear };
    let remap =
        raw::remap(gpu).or_else(|error| if is_unsupported(&error) { Ok(unsupported) } else { Err(error) });
    Ok(GpuFacts {
        uuid: queries.ask("nvmlDeviceGetUUID", gpu.uuid())?,
        minor: queries.ask("nvmlDeviceGetMinorNumber", gpu.minor_number())?,
        bus_id: queries.ask("nvmlDeviceGetPciInfo_v3", gpu.pci_info().map(|info| info.bus_id))?,
        name: queries.ask("nvmlDeviceGetName", gpu.name())?,
        brand: queries.ask("nvmlDeviceGetBrand", raw::brand(gpu))?,
        architecture: queries.ask("nvmlDeviceGetArchitecture", raw::architecture(gpu))?,
        addressing_mode: queries.ask("nvmlDeviceGetAddressingMode", raw::addressing_mode(gpu))?,
        module_id: queries.ask("nvmlDeviceGetModuleId", raw::module_id(gpu))?,
        remap: queries.ask("nvmlDeviceGetRemappedRows", remap)?,
        compute_capability,
        memory_bytes,
        virtualization_mode,
        mig,
        failed_queries: queries.failed,
    })
}

pub(super) fn fabric(gpu: &Device<'_>) -> Result<Option<FabricFacts>, String> {
    match raw::fabric(gpu) {
        Err(error) if is_unsupported(&error) => Ok(None),
        other => other.map(Some).map_err(|error| describe("nvmlDeviceGetGpuFabricInfo", &error)),
    }
}

/// Collects the failures of queries that are not needed to publish a GPU.
#[derive(Default)]
struct Optional {
    failed: Vec<String>,
}

impl Optional {
    /// Fails only if the answer shows that the GPU itself is unusable.
    fn ask<T>(&mut self, call: &str, answer: Result<T, NvmlError>) -> Result<Option<T>, String> {
        match answer {
            Ok(value) => return Ok(Some(value)),
            Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => {
                return Err(describe(call, &error));
            }
            Err(error) if is_unsupported(&error) => {}
            Err(error) => self.failed.push(describe(call, &error)),
        }
        Ok(None)
    }
}
