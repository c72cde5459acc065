//! The NVML calls for a GPU's compute mode.

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::ComputeMode as Mode;

use super::errors::{if_supported, is_unsupported, named};
use crate::types::ComputeMode;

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
        Some(outcome) => named("nvmlDeviceSetComputeMode", outcome).map(|()| set),
        None => Ok(if_supported("nvmlDeviceGetComputeMode", gpu.compute_mode())?.map(|mode| match mode {
            Mode::Default => ComputeMode::Default,
            Mode::Prohibited => ComputeMode::Prohibited,
            // Drivers have long treated the two as one.
            Mode::ExclusiveThread | Mode::ExclusiveProcess => ComputeMode::ExclusiveProcess,
        })),
    }
}
