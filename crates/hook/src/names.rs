//! Names that the hook and the CDI specs agree on.

/// The hook's file name.
pub const PROGRAM: &str = "gpu-dra-hook";

/// Where a CDI spec mounts things for the hook to put in place. A CDI mount would replace a pod's own
/// mount of the same path, so specs use only this directory, which no pod has a reason to mount.
pub const STAGING: &str = "/.gpu-dra";
