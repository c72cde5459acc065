//! Keeps a driver's ResourceSlices equal to its pools.
//!
//! `publisher` decides when to write, `writer` makes the requests, and `planner` works out one pool's changes
//! from the pure functions in `shares`, `layout`, `limits` and `changes`.

mod changes;
mod error;
mod layout;
mod limits;
mod planner;
mod pool;
mod publisher;
mod scope;
mod shares;
mod writer;

pub use error::PublishError;
pub use limits::is_dns_label;
pub use pool::{Partitionable, Pool, Pools};
pub use publisher::Publisher;
pub use shares::is_placeholder;
pub use writer::{Progress, SliceWriter};
