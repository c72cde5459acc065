//! One NVML event, as a node's state stores it.

/// An event that the driver has raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Its GPU's index.
    pub gpu: usize,
    /// One of the three types in [`events`](super::events).
    pub kind: u64,
    /// The XID, for that type.
    pub code: u64,
    /// The GPU instance that it was traced to.
    pub instance: Option<u32>,
}
