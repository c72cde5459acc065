//! Plain values and pure functions: what a node publishes, what a claim holds, and what is wrong with a GPU.
//!
//! This crate does no I/O. It uses only the data types of `nvidia` and `kubelet-plugin`, which `clippy.toml` enforces.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod devices;
pub mod domains;
pub mod eviction;
pub mod fabric;
pub mod faults;
mod gpu_id;
pub mod hand_over;
pub mod hash;
pub mod imex;
pub mod layout;
mod log_once;
pub mod overrides;
pub mod plan;
pub mod record;
pub mod repair;
#[cfg(test)]
mod tests;
pub mod usage;
pub mod vfio;

pub use api::cluster::DriverName;
pub use gpu_id::GpuId;
pub use log_once::LogOnce;
