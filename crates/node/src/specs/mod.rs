//! The base CDI spec, which has the NVIDIA driver and every device, and the helpers that claims' specs also use.

mod base;
pub mod domains;
pub mod edits;
pub mod grants;
pub mod names;

pub use base::{BaseSpec, Error};
pub use grants::GrantHook;
