//! What the plugin knows about one prepared claim.

mod claim;
mod device;
mod effects;
mod kind;

pub use claim::{Pod, Record};
pub use device::{HeldDevice, HeldMps};
pub use effects::{FoundPower, HeldFabric, HeldMetadata, HeldPower, HeldShare};
pub use kind::{DeviceKind, HeldChannel, HeldPartition, HeldVfio, OnDemand, Stage};
