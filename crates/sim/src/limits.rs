//! The size limit of a simulated node.

/// As many as the driver has minors for in its MIG tables.
pub(crate) const MAX_GPUS: u32 = 32;
