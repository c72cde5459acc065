//! The devices that a node can allocate, and the pool in which they are published.

mod allocatable;
mod attributes;
mod bus;
mod catalogue;
mod counters;
mod location;
mod order;
mod pool;
mod shares;

pub use allocatable::{Allocatable, Kind, gpu_name, is_on};
pub use attributes::device;
pub use bus::{Bus, BusGpu, is_vfio, vfio_name, vfio_uuid};
pub use catalogue::{Catalogue, Holdings, Use, can_partition};
pub use location::DeviceLocation;
pub use order::sort_for_packing;
pub use pool::pool;
pub use shares::{MpsForShares, Shares, make_shareable};
