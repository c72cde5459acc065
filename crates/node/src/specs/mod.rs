//! The base CDI spec, which has the driver and every device, and the parts that claims' specs share with it.

mod base;
pub mod edits;
pub mod grants;
pub mod names;

pub use base::{BaseSpec, Error};
pub use grants::GrantHook;
