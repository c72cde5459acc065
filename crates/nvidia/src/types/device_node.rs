//! The numbers of the driver's device nodes.

/// A character device's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceNumber {
    /// The driver's number.
    pub major: u32,
    /// The device's number within that driver.
    pub minor: u32,
}

/// The device node that grants a MIG capability, `/dev/nvidia-caps/nvidia-cap<minor>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capability {
    /// The node's minor.
    pub minor: u32,
    /// The node's permission bits.
    pub mode: u32,
}
