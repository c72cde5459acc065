//! The opaque configs that claims and classes give to the driver.
//!
//! - [`Config::decode`] turns one config's parameters into a value that can't be invalid, or lists its [`Mistakes`].
//! - [`entries`] decodes all of an allocation's configs, and [`winner`] picks the one for a device.
//! - [`MpsConfig::memory_limit_of`] resolves the limit for one device of a group.
//! - [`ChannelConfig`] is the config of a claim for a ComputeDomain.
//! - [`Quantity`] is an exact Kubernetes quantity.
//!
//! [`cluster`] has the rest of what the driver puts into a cluster's API. The crate works on Linux, macOS and Windows.

mod channel;
pub mod cluster;
mod config;
mod decode;
mod fields;
mod mistake;
mod mps;
mod path;
mod power;
mod precedence;
mod quantity;
mod spelling;
mod text;
mod vfio;

pub use channel::ChannelConfig;
pub use config::{
    API_VERSION, Config, DeviceType, GpuConfig, GpuSharing, Interval, Kind, MigDeviceConfig, MigSharing,
};
pub use decode::UNSUPPORTED_KINDS;
pub use mistake::{Mistake, Mistakes};
pub use mps::{DeviceKey, LimitError, MemoryLimit, MpsConfig, Percentage};
pub use path::{Path, Step};
pub use power::PowerConfig;
pub use precedence::{BadEntries, Entry, Source, Unsuited, entries, reaches, winner};
pub use quantity::{Quantity, QuantityError};
pub use spelling::closest;
pub use vfio::VfioConfig;
