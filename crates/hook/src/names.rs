//! Names that the hook and the CDI specs agree on.

/// The hook's file name.
pub const PROGRAM: &str = "gpu-dra-hook";

/// The directory where a CDI spec mounts ("stages") files for the hook to move into place. A CDI mount would
/// replace a pod's own mount of the same path, so specs use only this directory, which no pod has a reason to
/// mount.
pub const STAGING: &str = "/.gpu-dra";
