//! Passthrough: scans the PCI bus, and moves GPUs between their drivers and VFIO.

mod bus;
mod module;
mod nodes;
mod rebind;

pub use bus::{BusScanner, Features};
pub use nodes::container_nodes;
pub use rebind::{LockedDevice, RebindError, Rebinder, assumed_functions, write_to_sysfs};
