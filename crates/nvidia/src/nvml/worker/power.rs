//! The NVML calls for a GPU's persistence mode, power limit and clocks.

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::GpuLockedClocksSetting;

use super::errors::{if_changeable, if_supported};
use crate::types::{Bounds, PowerChange, PowerRanges};

pub(super) fn persistence(gpu: &mut Device<'_>, set: Option<bool>) -> Result<Option<bool>, String> {
    match set {
        // The mode is not read back, because turning it off invalidates the handle of a GPU that is a NUMA node.
        Some(mode) => Ok(if_changeable("nvmlDeviceSetPersistenceMode", gpu.set_persistent(mode))?.and(set)),
        None => if_supported("nvmlDeviceGetPersistenceMode", gpu.is_in_persistent_mode()),
    }
}

pub(super) fn ranges(gpu: &Device<'_>) -> Result<PowerRanges, String> {
    let constraints = if_supported(
        "nvmlDeviceGetPowerManagementLimitConstraints",
        gpu.power_management_limit_constraints(),
    )?;
    let memory = if_supported("nvmlDeviceGetSupportedMemoryClocks", gpu.supported_memory_clocks())?
        .unwrap_or_default();
    let mut graphics = Vec::new();
    for clock in &memory {
        let supported =
            if_supported("nvmlDeviceGetSupportedGraphicsClocks", gpu.supported_graphics_clocks(*clock))?;
        graphics.extend(supported.into_iter().flatten());
    }
    let bounds = |clocks: &[u32]| Some(Bounds { min: *clocks.iter().min()?, max: *clocks.iter().max()? });
    Ok(PowerRanges {
        limit_milliwatts: if_supported("nvmlDeviceGetPowerManagementLimit", gpu.power_management_limit())?,
        milliwatts: constraints.map(|limits| Bounds { min: limits.min_limit, max: limits.max_limit }),
        graphics_mhz: bounds(&graphics),
        memory_mhz: bounds(&memory),
    })
}

/// Returns `None` if the card does not support the change.
pub(super) fn change(gpu: &mut Device<'_>, change: PowerChange) -> Result<Option<()>, String> {
    let (call, answer) = match change {
        PowerChange::Limit(milliwatts) => {
            ("nvmlDeviceSetPowerManagementLimit", gpu.set_power_management_limit(milliwatts))
        }
        PowerChange::GraphicsClock(Some(Bounds { min, max })) => {
            let range = GpuLockedClocksSetting::Numeric { min_clock_mhz: min, max_clock_mhz: max };
            ("nvmlDeviceSetGpuLockedClocks", gpu.set_gpu_locked_clocks(range))
        }
        PowerChange::GraphicsClock(None) => ("nvmlDeviceResetGpuLockedClocks", gpu.reset_gpu_locked_clocks()),
        PowerChange::MemoryClock(Some(Bounds { min, max })) => {
            ("nvmlDeviceSetMemoryLockedClocks", gpu.set_mem_locked_clocks(min, max))
        }
        PowerChange::MemoryClock(None) => {
            ("nvmlDeviceResetMemoryLockedClocks", gpu.reset_mem_locked_clocks())
        }
    };
    if_changeable(call, answer)
}
