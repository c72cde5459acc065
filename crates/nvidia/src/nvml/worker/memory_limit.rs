//! The NVML calls for a cgroup's memory limit, which driver 615 adds.
//!
//! The struct's layout comes from other projects' bindings and not from NVIDIA's header, so the limit is read back.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlReturn_t};

use super::errors::{if_changeable, named};

/// The setter reads the first three fields.
#[repr(C)]
struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

type Call = unsafe extern "C" fn(nvmlDevice_t, *mut Limits) -> nvmlReturn_t;

/// Returns the hard limit that the driver reports afterwards, or `None` if the driver has no such limit.
pub(super) fn set(gpu: &Device<'_>, cgroup: &Path, bytes: u64) -> Result<Option<u64>, String> {
    const SET: &str = "nvmlDeviceSetMemoryLimits_v1";
    const GET: &str = "nvmlDeviceGetMemoryLimits_v1";
    let cgroup = CString::new(cgroup.as_os_str().as_bytes()).map_err(|cause| cause.to_string())?;
    let call = |name: &str, hard| {
        // A soft limit would be added to every ancestor cgroup, and stay there after this cgroup is gone.
        let mut limits = Limits { cgroup: cgroup.as_ptr(), soft: 0, hard, used: 0 };
        // SAFETY: both symbols have the type `Call`, the handle is live, and the string outlives the call.
        unsafe {
            let function = gpu
                .nvml()
                .lib()
                .__library
                .get::<Call>(name.as_bytes())
                .or(Err(NvmlError::FunctionNotFound))?;
            nvml_try(function(gpu.handle(), &raw mut limits)).map(|()| limits.hard)
        }
    };
    if_changeable(SET, call(SET, bytes).map(drop))?.map(|()| named(GET, call(GET, 0))).transpose()
}
