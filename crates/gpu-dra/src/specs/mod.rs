//! The CDI specs: a base one with the driver and every device, and a small one for each claim.

mod base;
pub mod claim;
pub mod edits;
mod grants;

pub use base::{BaseSpec, file_name as base_file_name, older_id};
pub use grants::GrantHook;
