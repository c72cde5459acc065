//! The parts that a driver is expected to have, although no library is linked to them.

use super::problems::Missing;
use super::source::Sources;
use crate::manifest::FIXED_PATHS;

/// Each entry: if the volume has the first path, it should have the second, which the named feature needs.
const COMPANIONS: [(&str, &str, &str); 3] = [
    ("lib64/libnvidia-ml.so.1", "bin/nvidia-smi", "time-slicing"),
    ("lib64/libcuda.so.1", "lib64/libnvidia-ptxjitcompiler.so.1", "CUDA's PTX compilation"),
    ("bin/nvidia-cuda-mps-control", "bin/nvidia-cuda-mps-server", "MPS"),
];

/// Each entry: a library, the directory of the config file that points a loader to it, and the loader's name.
const LOADER_FILES: [(&str, &str, &str); 3] = [
    ("lib64/libEGL_nvidia.so.0", "/usr/share/glvnd/egl_vendor.d/", "EGL"),
    ("lib64/libnvidia-glvkspirv.so", "/etc/vulkan/icd.d/", "Vulkan"),
    ("lib64/libnvidia-opencl.so.1", "/etc/OpenCL/vendors/", "OpenCL"),
];

pub(super) fn missing(sources: &Sources) -> impl Iterator<Item = Missing> {
    let has = |start: &str| sources.keys().any(|path| path.starts_with(start));
    let companions = COMPANIONS.map(|(present, part, user)| (present, part.to_owned(), user));
    let files =
        LOADER_FILES.map(|(present, directory, user)| (present, format!("{FIXED_PATHS}{directory}"), user));
    let lacking =
        companions.into_iter().chain(files).filter(move |(present, part, _)| has(present) && !has(part));
    lacking.map(|(_, part, user)| Missing {
        library: if part.ends_with('/') { part + "*nvidia*" } else { part },
        needed_by: user.into(),
    })
}
