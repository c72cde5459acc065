//! The simulated `libcuda.so.1`: enough of the driver API to start up and list GPUs. It computes nothing.

#![allow(unsafe_code, non_snake_case)]

#[path = "../src/model/mod.rs"]
pub mod model;

use std::path::Path;

use model::fabric::Phase;
use model::identity::View;

const INVALID_VALUE: u32 = 1;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const SYSTEM_NOT_READY: u32 = 802;
const DRIVER_MISMATCH: u32 = 803;
const UNKNOWN: u32 = 999;

/// Writes what `query` finds to `answer`, if CUDA can run here.
fn answer<T>(answer: Option<&mut T>, query: impl FnOnce(View) -> Option<T>) -> u32 {
    let Some(view) = View::now().filter(|view| !view.visible_gpus().is_empty()) else {
        return NO_DEVICE;
    };
    if !view.matches_module() {
        return DRIVER_MISMATCH;
    }
    if !view.root.as_deref().unwrap_or(Path::new("/")).join("dev/nvidia-uvm").exists() {
        return UNKNOWN;
    }
    let is_unregistered = |gpu| matches!(view.state.fabric_phase(gpu), Phase::Starting | Phase::Broken);
    if view.root.is_some() && view.visible_gpus().into_iter().any(is_unregistered) {
        return SYSTEM_NOT_READY;
    }
    let Some(answer) = answer else { return INVALID_VALUE };
    query(view).map(|value| *answer = value).map_or(INVALID_DEVICE, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    answer(Some(&mut ()), |_| Some(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Option<&mut i32>) -> u32 {
    answer(version, |view| Some(model::profile::cuda_version(&view.version)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Option<&mut i32>) -> u32 {
    answer(count, |view| view.visible_gpus().len().try_into().ok())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Option<&mut u32>, ordinal: u32) -> u32 {
    answer(device, |view| view.visible_gpus().get(ordinal as usize).map(|_| ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Option<&mut [u8; 16]>, device: u32) -> u32 {
    answer(uuid, |view| {
        let gpu = &view.state.gpus[*view.visible_gpus().get(device as usize)?];
        Some(u128::from_str_radix(&gpu.uuid.strip_prefix("GPU-")?.replace('-', ""), 16).ok()?.to_be_bytes())
    })
}
