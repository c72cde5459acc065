//! The commands that change nothing: `doctor` and `devices` on a node, and `status` and `validate` anywhere.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod devices;
pub mod doctor;
mod gpu_driver;
mod local;
mod selector;
pub mod status;
mod text;
pub mod validate;

pub use local::Installation;
