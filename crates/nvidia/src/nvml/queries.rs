//! The NVML calls. They run only in the worker.

use std::path::Path;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::protocol::{GpuFacts, SystemFacts};
use super::raw;

pub(super) fn start(library: &Path) -> Result<Nvml, String> {
    Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
        NvmlError::LibloadingError(cause) => format!("cannot load the library: {cause}"),
        NvmlError::DriverNotLoaded => "driver not loaded: load the `nvidia` kernel module".into(),
        NvmlError::LibRmVersionMismatch => {
            "the library and the loaded kernel module differ in version".into()
        }
        other => format!("nvmlInit_v2: {other}"),
    })
}

pub(super) fn system(nvml: &Nvml) -> Result<SystemFacts, String> {
    let mut queries = Optional::default();
    Ok(SystemFacts {
        gpu_count: nvml.device_count().map_err(|error| format!("nvmlDeviceGetCount_v2: {error}"))?,
        driver_version: queries.ask("nvmlSystemGetDriverVersion", nvml.sys_driver_version())?,
        cuda_version: queries.ask("nvmlSystemGetCudaDriverVersion", raw::cuda_version(nvml))?,
        failed_queries: queries.failed,
    })
}

pub(super) fn gpu(nvml: &Nvml, index: u32) -> Result<GpuFacts, String> {
    let gpu =
        nvml.device_by_index(index).map_err(|error| format!("nvmlDeviceGetHandleByIndex_v2: {error}"))?;
    // Not optional: a partitioned GPU must never be offered whole.
    let mig_enabled = match gpu.mig_mode() {
        Ok(mode) => mode.current != 0,
        Err(error) if is_unsupported(&error) => false,
        Err(error) => return Err(format!("nvmlDeviceGetMigMode: {error}")),
    };
    let mut queries = Optional::default();
    let capability = gpu.cuda_compute_capability().map(|capability| (capability.major, capability.minor));
    Ok(GpuFacts {
        uuid: queries.ask("nvmlDeviceGetUUID", gpu.uuid())?,
        minor: queries.ask("nvmlDeviceGetMinorNumber", gpu.minor_number())?,
        bus_id: queries.ask("nvmlDeviceGetPciInfo_v3", gpu.pci_info().map(|info| info.bus_id))?,
        name: queries.ask("nvmlDeviceGetName", gpu.name())?,
        brand: queries.ask("nvmlDeviceGetBrand", raw::brand(&gpu))?,
        architecture: queries.ask("nvmlDeviceGetArchitecture", raw::architecture(&gpu))?,
        compute_capability: queries.ask("nvmlDeviceGetCudaComputeCapability", capability)?,
        memory_bytes: queries.ask("nvmlDeviceGetMemoryInfo", raw::total_memory(&gpu))?,
        addressing_mode: queries.ask("nvmlDeviceGetAddressingMode", raw::addressing_mode(&gpu))?,
        mig_enabled,
        failed_queries: queries.failed,
    })
}

fn is_unsupported(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported | NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_))
}

/// Queries that a GPU can do without.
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
                return Err(format!("{call}: {error}"));
            }
            Err(error) if is_unsupported(&error) => {}
            Err(error) => self.failed.push(format!("{call}: {error}")),
        }
        Ok(None)
    }
}
