//! The commands that need no node: `status`, `doctor`, `preflight` and `validate`. None of them changes anything.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

mod access;
pub mod cli;
pub mod doctor;
mod gpu_driver;
mod preflight;
mod selector;
mod status;
mod validate;
mod workloads;

pub use access::Access;
