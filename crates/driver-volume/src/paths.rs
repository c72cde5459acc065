//! Well-known paths inside a container.

/// Where containers mount the volume. NVIDIA's CUDA images have long searched here.
pub const MOUNT_POINT: &str = "/usr/local/nvidia";

/// Where an image keeps CUDA's forward-compatibility libraries.
pub const COMPAT_DIRECTORY: &str = "/usr/local/cuda/compat";
