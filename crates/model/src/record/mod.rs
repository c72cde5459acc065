//! What the plugin knows about one prepared claim.

mod claim;
mod device;
mod kind;

pub use claim::{Pod, Record};
pub use device::{HeldDevice, HeldMps};
pub use kind::{DeviceKind, HeldChannel, HeldPartition, OnDemand, Stage};
