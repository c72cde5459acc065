//! The commands that change nothing on a node: `doctor` and `devices`.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod devices;
pub mod doctor;
mod local;

pub use local::Installation;
